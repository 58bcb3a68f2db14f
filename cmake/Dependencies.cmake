# Everything but MLIR. No CUDA library is linked: the driver, nvJitLink and NVRTC are opened lazily.
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
find_path(TREADLE_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(TREADLE_CUDA_INCLUDE_DIR cuda.h REQUIRED
          HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include nvidia/cu13/include)
