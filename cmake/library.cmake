# The target crowdnms::crowdnms. It is always shared: in a static library, the linker could hand
# standard-library code from the AVX2 build to the rest of a program.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(crowdnms SHARED cpp/c_interface.cpp)
add_library(crowdnms::crowdnms ALIAS crowdnms)
target_compile_definitions(crowdnms PRIVATE CROWDNMS_BUILDING)
target_include_directories(crowdnms PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The structs may grow in a minor release.
set_target_properties(crowdnms PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(CMAKE_SYSTEM_NAME STREQUAL Linux)  # libstdc++'s templates ignore hidden visibility
  file(GENERATE OUTPUT exports.map CONTENT "{ global: crowdnms_*; local: *; };")
  target_link_options(crowdnms PRIVATE "LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map")
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/crowdnms)
write_basic_package_version_file(crowdnms-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS crowdnms EXPORT crowdnms-config)
install(EXPORT crowdnms-config NAMESPACE crowdnms:: DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/crowdnms-config-version.cmake DESTINATION ${package})
install(FILES include/crowdnms.h TYPE INCLUDE)
