file(GLOB sources CONFIGURE_DEPENDS *.c cpu/*.c)
target_sources(muon_core PRIVATE ${sources})
target_include_directories(muon_core SYSTEM PUBLIC ${DNNL_INCLUDE_DIR})
target_compile_options(muon_core PRIVATE ${OpenMP_C_FLAGS})
target_link_libraries(muon_core PUBLIC ${DNNL_LIBRARY} ${OpenMP_C_LIBRARIES})

# Neither changes a result; without them, loops that select or take roots stay scalar.
set_source_files_properties(${sources} TARGET_DIRECTORY muon_core
                            PROPERTIES COMPILE_OPTIONS "-fno-trapping-math;-fno-math-errno")
# Their bits depend on the shape and the processor alone, so they may use fused multiply-adds.
set_property(SOURCE cpu/cholesky.c cpu/factor.c cpu/exact.c TARGET_DIRECTORY muon_core APPEND
             PROPERTY COMPILE_OPTIONS -ffp-contract=fast)
# Instrumenting their unrolled loops takes the compiler minutes, so the sanitizers and the fuzzers
# leave them out. Their tests fill the memory around each operand with NaN instead, except for the
# lanes, whose operands lie in a worker's own memory.
set_property(SOURCE cpu/cholesky.c cpu/direct.c cpu/fixed.c cpu/inverses.c cpu/lanes.c cpu/thin.c
             TARGET_DIRECTORY muon_core APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
