# The optional modules; see src/base/module.h.

# pip passes the environment on, so a requirement may come from there too.
string(REGEX MATCHALL "[^;, ]+" required_modules "${MUONSHARD_REQUIRE};$ENV{MUONSHARD_REQUIRE}")
string(TOLOWER "${required_modules}" required_modules)
foreach(name ${required_modules})
  if(NOT name MATCHES "^(cuda|nccl|mpi)$")
    message(FATAL_ERROR "MUONSHARD_REQUIRE has '${name}'; the modules are cuda, nccl and mpi")
  endif()
endforeach()

# Adds the target muon_NAME, which is lib/muonshard/NAME.so.
function(muon_add_module name)
  add_library(muon_${name} MODULE ${ARGN})
  target_link_libraries(muon_${name} PRIVATE muon_base)
  set_target_properties(muon_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                        BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/muonshard)
  install(TARGETS muon_${name} LIBRARY DESTINATION lib/muonshard)
endfunction()

# Leaves out the named modules, unless one is required. pip hides what a build prints, so the
# library keeps the reason, and gives it to whoever asks for the module.
function(muon_omit_modules reason)
  foreach(name ${ARGN})
    if(name IN_LIST required_modules)
      message(FATAL_ERROR "MUONSHARD_REQUIRE asks for the ${name} module, but ${reason}")
    endif()
    message(STATUS "Building without the ${name} module: ${reason}")
    string(TOUPPER ${name} name)
    set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/base/module.c TARGET_DIRECTORY muon_core APPEND
                 PROPERTY COMPILE_DEFINITIONS "MUON_WHY_NO_${name}=\"${reason}\"")
  endforeach()
endfunction()
