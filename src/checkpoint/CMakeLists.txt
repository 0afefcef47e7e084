file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(muon_core PRIVATE ${sources})

# Debian's xxHash chooses the processor's widest vectors. conda-forge's cannot, and there the code
# of the header is twice as fast as that of the library.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::XXHASH)
# A conda's Python loads its own xxHash, whichever one pip built with.
if(NOT SKBUILD)
  check_symbol_exists(XXH3_64bits_update_dispatch xxh_x86dispatch.h XXHASH_DISPATCHES)
endif()
set_property(SOURCE box_io.c TARGET_DIRECTORY muon_core PROPERTY COMPILE_DEFINITIONS
             $<IF:$<BOOL:${XXHASH_DISPATCHES}>,MUON_XXH_DISPATCH,XXH_INLINE_ALL>)
