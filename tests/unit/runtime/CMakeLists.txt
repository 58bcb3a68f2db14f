add_library(fake-cuda-driver SHARED fake/FakeDriver.cpp)
target_include_directories(fake-cuda-driver SYSTEM PRIVATE ${TREADLE_CUDA_INCLUDE_DIR})
target_link_libraries(fake-cuda-driver PRIVATE treadle_options)

# Linked as well as opened, so that tests can make streams and graphs with it.
target_link_libraries(runtime-tests PRIVATE fake-cuda-driver)
target_compile_definitions(runtime-tests PRIVATE
  TREADLE_FAKE_DRIVER="$<TARGET_FILE:fake-cuda-driver>")

# A program of its own, so that the real driver never meets the fake one's symbols.
add_executable(runtime-gpu-tests gpu/GpuTest.cpp Toys.cpp)
target_compile_options(runtime-gpu-tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(runtime-gpu-tests PRIVATE
  GTest::gtest_main treadle_runtime_objects treadle_options)
add_test(NAME runtime-gpu COMMAND runtime-gpu-tests)
