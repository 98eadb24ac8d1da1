# Makes find_package(packmul) work.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/packmul)
install(TARGETS packmul EXPORT packmul)
install(DIRECTORY include/packmul TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT packmul NAMESPACE packmul:: FILE packmul-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(packmul-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/packmul-config.cmake ${PROJECT_BINARY_DIR}/packmul-config-version.cmake
  DESTINATION ${package_dir})
