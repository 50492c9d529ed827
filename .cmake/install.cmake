# The installed package. It records no path of this machine, so its prefix can be moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/gradsync)
install(DIRECTORY include/gradsync DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/gradsync)
install(TARGETS gradsync EXPORT gradsync INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT gradsync NAMESPACE gradsync:: FILE gradsync-targets.cmake
        DESTINATION ${package_folder})

write_basic_package_version_file(${PROJECT_BINARY_DIR}/gradsync-config-version.cmake
                                 COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(FILES .cmake/components.cmake .cmake/gradsync-config.cmake
              ${PROJECT_BINARY_DIR}/gradsync-config-version.cmake
        DESTINATION ${package_folder})

# CPack has one configuration for a whole build, which belongs to the top project.
if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME gradsync-${PROJECT_VERSION})
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  include(CPack)
endif()
