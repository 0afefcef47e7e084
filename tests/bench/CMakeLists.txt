add_executable(bench-checkpoint checkpoint.c)
target_link_libraries(bench-checkpoint PRIVATE muon_core)
