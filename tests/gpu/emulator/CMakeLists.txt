# build/emulated is a second prefix: copies of the programs, beside modules that run on the CPU.
enable_language(CXX)
pkg_check_modules(LAPACKE REQUIRED IMPORTED_TARGET openblas lapacke)
set(CMAKE_CXX_STANDARD 17)
set(prefix ${PROJECT_BINARY_DIR}/emulated)
set(cuda ${PROJECT_SOURCE_DIR}/src/device/cuda)
add_compile_definitions(OMPI_SKIP_MPICXX)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O2;-Wall;-Wno-unknown-pragmas;-Wno-psabi;-fno-strict-aliasing>")
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

# Under NCCL's name, so that the NCCL module finds it in the process.
file(GLOB parts CONFIGURE_DEPENDS *.cpp)
list(FILTER parts EXCLUDE REGEX solver.cpp)
add_library(emulator SHARED ${parts})
target_link_libraries(emulator PRIVATE muon_base PkgConfig::LAPACKE MPI::MPI_C)
set_target_properties(emulator PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${prefix}/lib)

# Under cuSOLVER's name, since the CUDA module loads it by that.
find_file(CUSOLVER_HEADER cusolver_common.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
file(STRINGS ${CUSOLVER_HEADER} solver_major REGEX "define CUSOLVER_VER_MAJOR")
string(REGEX MATCH "[0-9]+" solver_major "${solver_major}")
add_library(emulated_solver SHARED solver.cpp)
target_link_libraries(emulated_solver PRIVATE emulator PkgConfig::LAPACKE)
set_target_properties(emulated_solver PROPERTIES OUTPUT_NAME cusolver SOVERSION ${solver_major}
                      LIBRARY_OUTPUT_DIRECTORY ${prefix}/lib)

file(GLOB host CONFIGURE_DEPENDS ${cuda}/*.c)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${cuda}/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
    "-include;${CMAKE_CURRENT_SOURCE_DIR}/language.h;-ffp-contract=off;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
add_library(emulated_cuda MODULE ${host} ${kernels})
add_library(emulated_nccl MODULE ${PROJECT_SOURCE_DIR}/src/transport/nccl.c ${cuda}/status.c)
foreach(name cuda nccl)
  target_link_libraries(emulated_${name} PRIVATE muon_base emulator)
  # An RPATH, which puts the emulated libraries ahead of real ones on LD_LIBRARY_PATH.
  target_link_options(emulated_${name} PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(emulated_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${prefix}/lib/muonshard)
endforeach()
target_link_libraries(emulated_cuda PRIVATE CUDA::cublasLt)
target_link_options(emulated_cuda PRIVATE LINKER:--wrap=cudaEventQuery)

foreach(program test-device test-method test-gpu test-startup test-link test-ranks bench-products gpu-workload muon_program)
  list(APPEND programs $<TARGET_FILE:${program}>)
endforeach()
add_custom_target(emulated ALL
  COMMAND ${CMAKE_COMMAND} -E make_directory ${prefix}/bin
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${programs} ${prefix}/bin
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:muon_mpi> ${prefix}/lib/muonshard
  DEPENDS emulated_cuda emulated_nccl emulated_solver)

# These skip the start-up test, which takes seconds here, unless they undo that themselves.
function(add_emulated_test name hopper)
  add_test(NAME emulated-${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(emulated-${name} PROPERTIES TIMEOUT 300 ENVIRONMENT
                       "MUONSHARD_HOPPER=${hopper};MUONSHARD_STARTUP_TEST=0;OPENBLAS_NUM_THREADS=1"
                       FAIL_REGULAR_EXPRESSION "no GPU;Tested: 0")
endfunction()

add_emulated_test(device 0 ${prefix}/bin/test-device --jobs 1 --filter cuda/*)
add_emulated_test(methods 0 ${prefix}/bin/test-method --jobs 1 --filter cuda/@\(methods|real|singular|a_failed|a_strided|each_matrix\)*)
add_emulated_test(floors 1 ${prefix}/bin/test-method --jobs 1 --filter cuda/singular_values*)
add_emulated_test(products 0 ${prefix}/bin/test-gpu --jobs 1 --filter products/*)
add_emulated_test(hopper 1 ${prefix}/bin/test-gpu --jobs 1 --filter products/*)
# The emulator's two multiprocessors would never choose the tiles that small batches get on a GPU.
foreach(width 64 192)
  add_emulated_test(width-${width} 1 env MUONSHARD_CUDA_TUNING=tile_width=${width}
                    ${prefix}/bin/test-gpu --jobs 1 --filter products/halves*)
endforeach()
add_emulated_test(steps 1 ${prefix}/bin/test-gpu --jobs 1 --filter steps/*)
add_emulated_test(startup 1 ${prefix}/bin/test-startup --jobs 1)
add_emulated_test(holders 0 ${PROJECT_SOURCE_DIR}/launch/local-mpirun -n 2 ${prefix}/bin/test-ranks --device cuda holders replan qk-clip rules)
add_emulated_test(waves 0 ${PROJECT_SOURCE_DIR}/launch/local-mpirun -n 3 ${prefix}/bin/test-ranks --device cuda --trials 6 waves)
add_emulated_test(cpu-service 0 ${PROJECT_SOURCE_DIR}/launch/local-mpirun -n 3 ${prefix}/bin/test-ranks --device cuda --services 1 --cpu-service options)
add_emulated_test(gpu-check 0 tests/gpu/rehearsal ${prefix}/bin)

# The example calls the CUDA runtime itself, so it is linked anew.
if(MUONSHARD_EXAMPLES)
  set(examples ${PROJECT_SOURCE_DIR}/launch/examples)
  add_executable(emulated_trainer ${examples}/train_moe.c ${examples}/gpu_memory.c)
  target_compile_definitions(emulated_trainer PRIVATE WITH_CUDA)
  target_compile_options(emulated_trainer PRIVATE -Wp,-U_GNU_SOURCE) # the file defines it
  target_link_libraries(emulated_trainer PRIVATE moe muon_core emulator CUDA::cublasLt)
  target_link_options(emulated_trainer PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(emulated_trainer PROPERTIES OUTPUT_NAME train-moe
                        RUNTIME_OUTPUT_DIRECTORY ${prefix}/bin)
  add_emulated_test(example 1 tests/gpu/example ${prefix}/bin 4 0.03)
endif()
