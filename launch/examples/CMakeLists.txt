# This folder also builds by itself against an installed muonshard, and is a start for a trainer.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(train-moe LANGUAGES C)
  find_package(muonshard 0.1 REQUIRED)
  find_package(PkgConfig REQUIRED)
endif()

pkg_check_modules(EXAMPLE_BLAS REQUIRED IMPORTED_TARGET openblas)
add_library(moe STATIC moe.c)
target_include_directories(moe PUBLIC .)
target_link_libraries(moe PUBLIC PkgConfig::EXAMPLE_BLAS m)

add_executable(train-moe train_moe.c)
target_link_libraries(train-moe PRIVATE moe muonshard::muonshard)
