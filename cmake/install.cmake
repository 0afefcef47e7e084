# The library, its headers and the files by which CMake and pkg-config find them. Modules and the
# program install themselves. Nothing installed names the prefix, so the tree can be moved.
include(CMakePackageConfigHelpers)

add_library(muonshard::muonshard ALIAS muonshard)
target_link_options(muonshard PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)

install(TARGETS muonshard EXPORT muonshard LIBRARY DESTINATION lib)
install(DIRECTORY include/muonshard DESTINATION include)
install(EXPORT muonshard NAMESPACE muonshard:: FILE muonshard-config.cmake
        DESTINATION lib/cmake/muonshard)

write_basic_package_version_file(muonshard-config-version.cmake COMPATIBILITY SameMinorVersion)
configure_file(${CMAKE_CURRENT_LIST_DIR}/muonshard.pc.in muonshard.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/muonshard-config-version.cmake DESTINATION lib/cmake/muonshard)
install(FILES ${PROJECT_BINARY_DIR}/muonshard.pc DESTINATION lib/pkgconfig)
