add_executable(warm-call-benchmark WarmCall.cpp)
target_link_libraries(warm-call-benchmark PRIVATE treadle_runtime_objects treadle_options)
