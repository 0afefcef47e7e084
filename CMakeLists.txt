cmake_minimum_required(VERSION 3.22)
project(muonshard VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "The Muon optimizer for Mixture-of-Experts training, sharded over ranks")

option(MUONSHARD_CUDA "Build the CUDA and NCCL modules if nvcc is found" ON)
option(MUONSHARD_MPI "Build the MPI module if MPI is found" ON)
set(MUONSHARD_REQUIRE "" CACHE STRING "Modules without which the build fails: cuda, nccl or mpi")
option(MUONSHARD_EXAMPLES "Build the example trainer" ON)
option(MUONSHARD_TESTS "Build the tests" OFF)
option(MUONSHARD_WERROR "Treat warnings as errors" OFF)
option(MUONSHARD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree has the layout of an install, and both can be moved as a whole.
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Contraction into fused multiply-adds would make bits depend on how a loop was vectorized.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers;-ffp-contract=off>")
if(MUONSHARD_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-Werror>)
endif()
if(MUONSHARD_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

include(cmake/dependencies.cmake)

add_library(muon_base STATIC src/base/base.c)
target_include_directories(muon_base PUBLIC include src)
target_compile_definitions(muon_base PUBLIC _GNU_SOURCE MUON_VERSION="${PROJECT_VERSION}")

# The whole library with its internal symbols, which the program and the unit tests use too.
add_library(muon_core OBJECT src/base/box.c src/base/module.c)
target_link_libraries(muon_core PUBLIC muon_base PkgConfig::JANSSON PkgConfig::XXHASH Threads::Threads
                                       m ${CMAKE_DL_LIBS})

add_library(muonshard SHARED)
target_link_libraries(muonshard PRIVATE muon_core)
target_link_options(muonshard PRIVATE LINKER:--no-undefined)
target_include_directories(muonshard INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                               $<INSTALL_INTERFACE:include>)
set_target_properties(muonshard PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

include(cmake/modules.cmake)
foreach(part device device/cuda method plan transport format world rule state step checkpoint optimizer service cli)
  add_subdirectory(src/${part})
endforeach()
include(cmake/identity.cmake)
include(cmake/install.cmake)

if(MUONSHARD_EXAMPLES)
  add_subdirectory(launch/examples)
endif()
if(MUONSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
