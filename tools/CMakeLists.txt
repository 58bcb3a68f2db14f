file(GLOB command_sources CONFIGURE_DEPENDS treadle/*.cpp)
list(FILTER command_sources EXCLUDE REGEX "/Main\\.cpp$")
add_library(treadle_command_objects OBJECT ${command_sources})
target_link_libraries(treadle_command_objects PUBLIC treadle_options)
target_compile_options(treadle_command_objects PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(treadle-cli treadle/Main.cpp)
add_executable(Treadle::cli ALIAS treadle-cli)
set_target_properties(treadle-cli PROPERTIES
  OUTPUT_NAME treadle EXPORT_NAME cli BUILD_RPATH_USE_ORIGIN ON)
target_link_libraries(treadle-cli PRIVATE treadle)

add_executable(treadle-opt treadle-opt/Main.cpp)
target_include_directories(treadle-opt SYSTEM PRIVATE ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_link_libraries(treadle-opt PRIVATE treadle_internals MLIROptLib)
