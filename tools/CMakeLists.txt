add_executable(treadle-opt treadle-opt/Main.cpp)
target_include_directories(treadle-opt SYSTEM PRIVATE ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_link_libraries(treadle-opt PRIVATE treadle_internals MLIROptLib)
