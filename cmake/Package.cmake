# What `cmake --install` writes. Components: library, runtime, command and development.
include(CMakePackageConfigHelpers)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR}
           OUTPUT_VARIABLE libraries_from_programs)
set_target_properties(treadle-cli PROPERTIES INSTALL_RPATH $ORIGIN/${libraries_from_programs})

install(TARGETS treadle EXPORT Treadle COMPONENT library)
install(TARGETS treadle_runtime EXPORT Treadle COMPONENT runtime)
install(TARGETS treadle-cli EXPORT Treadle COMPONENT command)
install(DIRECTORY include/treadle TYPE INCLUDE COMPONENT development)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Treadle)
write_basic_package_version_file(TreadleConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT Treadle FILE TreadleConfig.cmake NAMESPACE Treadle:: DESTINATION ${package_folder}
        COMPONENT development)
install(FILES ${PROJECT_BINARY_DIR}/TreadleConfigVersion.cmake DESTINATION ${package_folder}
        COMPONENT development)
