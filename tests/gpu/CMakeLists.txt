if(NOT TARGET muon_cuda)
  return()
endif()

muon_add_unit_test(gpu products.c steps.c)
target_link_libraries(test-gpu PRIVATE muon_support)
muon_add_unit_test(startup startup.c)
target_link_libraries(test-startup PRIVATE muon_support)
add_executable(test-link link.c)
target_link_libraries(test-link PRIVATE muon_core)
add_executable(gpu-workload workload.c)
target_link_libraries(gpu-workload PRIVATE muon_core)
add_executable(bench-products bench_products.c)
target_link_libraries(bench-products PRIVATE muon_core)

add_test(NAME gpu-check-without-a-gpu WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND sh -c
         "CUDA_VISIBLE_DEVICES= OUT= launch/gpu-check --build \"$0\"; echo status $?" ${PROJECT_BINARY_DIR})
set_tests_properties(gpu-check-without-a-gpu PROPERTIES
                     PASS_REGULAR_EXPRESSION "there is no usable GPU.*status 1")

# The emulator implements NCCL's own header, and so checks src/transport/nccl_abi.h against it.
# That header is no part of the toolkit, but PyTorch's wheels bring one.
find_package(CUDAToolkit REQUIRED QUIET)
execute_process(COMMAND python3 -c "import nvidia.nccl as n; print(*n.__path__, sep=';', end='')"
                OUTPUT_VARIABLE nccl_wheel ERROR_QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATHS ${nccl_wheel}
          PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR AND TARGET muon_mpi)
  add_subdirectory(emulator)
endif()
