# Finds the libraries, which may come from the system, from conda or from a cluster's modules.

# An active conda environment comes first only if it has all three. PyTorch alone brings oneDNN
# there, and one folder of headers would then hide another.
set(conda $ENV{CONDA_PREFIX})
if(conda AND EXISTS ${conda}/include/dnnl.h AND EXISTS ${conda}/include/jansson.h
   AND EXISTS ${conda}/include/xxhash.h)
  list(APPEND CMAKE_PREFIX_PATH ${conda})
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)
if(MUONSHARD_MPI)
  find_package(MPI COMPONENTS C)
endif()

# Some module systems set only the compiler's own variables.
cmake_path(CONVERT "$ENV{CPATH}:$ENV{C_INCLUDE_PATH}" TO_CMAKE_PATH_LIST header_folders)
cmake_path(CONVERT "$ENV{LIBRARY_PATH}" TO_CMAKE_PATH_LIST library_folders)
list(APPEND CMAKE_INCLUDE_PATH ${header_folders})
list(APPEND CMAKE_LIBRARY_PATH ${library_folders})

pkg_check_modules(JANSSON IMPORTED_TARGET jansson)
pkg_check_modules(XXHASH IMPORTED_TARGET libxxhash>=0.8)
# oneDNN's own CMake package asks for OpenCL's headers, which nothing here needs.
find_path(DNNL_INCLUDE_DIR dnnl.h)
find_library(DNNL_LIBRARY dnnl)

set(missing "")
if(NOT DNNL_INCLUDE_DIR OR NOT DNNL_LIBRARY)
  list(APPEND missing oneDNN)
endif()
if(NOT JANSSON_FOUND)
  list(APPEND missing jansson)
endif()
if(NOT XXHASH_FOUND)
  list(APPEND missing xxHash)
endif()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "muonshard cannot find ${missing}. Get them in one of these ways:\n"
    "  conda install -c conda-forge onednn jansson xxhash    (in the active environment)\n"
    "  sudo apt-get install libdnnl-dev libjansson-dev libxxhash-dev\n"
    "  load their modules, or list their prefixes in CMAKE_PREFIX_PATH\n")
endif()

# Sets `variable` to the folders of those libraries that the loader would not find by itself. CMake
# alone drops them at install, and never records one that is on LIBRARY_PATH.
function(muon_run_path variable)
  set(folders "")
  foreach(library ${ARGN})
    cmake_path(GET library PARENT_PATH folder)
    cmake_path(NORMAL_PATH folder)
    if(IS_ABSOLUTE "${folder}" AND NOT folder MATCHES "^(/usr)?/lib(64|/${CMAKE_LIBRARY_ARCHITECTURE})?$")
      list(APPEND folders ${folder})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES folders)
  set(${variable} ${folders} PARENT_SCOPE)
endfunction()

muon_run_path(run_path ${DNNL_LIBRARY} ${JANSSON_LINK_LIBRARIES} ${XXHASH_LINK_LIBRARIES})
list(APPEND CMAKE_BUILD_RPATH ${run_path})
list(APPEND CMAKE_INSTALL_RPATH ${run_path})
# conda's linker does not follow a run path to what a library needs in turn.
foreach(folder ${run_path})
  add_link_options(LINKER:-rpath-link,${folder})
endforeach()
