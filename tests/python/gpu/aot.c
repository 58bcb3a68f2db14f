/* aot cuda|simulator Q_LEN KV_LEN: causal attention on the bf16 files q, k and v, into the file
 * out. It links Treadle's runtime alone, and takes its device memory from the driver. */
#include "kernels.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { QUERY_HEADS = 8, KV_HEADS = 2, DIM = 128 };

static void *driver; /* Null in the simulator. */

static void require(int holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
  }
}

#define CUDA(name, parameters, ...)                                                                \
  require(((int(*) parameters)dlsym(driver, name))(__VA_ARGS__) == 0, name)

static void start_cuda(void) {
  void *context;
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  require(driver != NULL, "opening the driver");
  CUDA("cuInit", (unsigned), 0);
  CUDA("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
  CUDA("cuCtxSetCurrent", (void *), context);
}

static size_t bytes_of(const treadle_tensor *tensor) { return 2 * (size_t)tensor->strides[0]; }

static treadle_tensor load(const char *path, int64_t length, int64_t heads) {
  treadle_tensor tensor = {.dtype = TREADLE_BF16,
                           .rank = 4,
                           .shape = {1, length, heads, DIM},
                           .strides = {length * heads * DIM, heads * DIM, DIM, 1},
                           .device = driver ? 0 : TREADLE_HOST};
  const size_t bytes = bytes_of(&tensor);
  void *host = tensor.data = malloc(bytes);
  FILE *file = fopen(path, "rb");
  require(file && fread(host, 1, bytes, file) == bytes && fclose(file) == 0, path);
  if (driver) {
    CUDA("cuMemAlloc_v2", (void **, size_t), &tensor.data, bytes);
    CUDA("cuMemcpyHtoD_v2", (void *, void *, size_t), tensor.data, host, bytes);
    free(host);
  }
  return tensor;
}

static void save(const char *path, const treadle_tensor *tensor) {
  const size_t bytes = bytes_of(tensor);
  void *host = driver ? malloc(bytes) : tensor->data;
  if (driver)
    CUDA("cuMemcpyDtoH_v2", (void *, void *, size_t), host, tensor->data, bytes);
  FILE *file = fopen(path, "wb");
  require(file && fwrite(host, 1, bytes, file) == bytes && fclose(file) == 0, path);
}

int main(int count, char **words) {
  require(count == 4, "usage: aot cuda|simulator Q_LEN KV_LEN");
  if (strcmp(words[1], "cuda") == 0)
    start_cuda();
  const treadle_call_options options = {.backend = driver ? TREADLE_BACKEND_CUDA
                                                          : TREADLE_BACKEND_SIMULATOR};
  const treadle_tensor q = load("q", atoi(words[2]), QUERY_HEADS);
  const treadle_tensor k = load("k", atoi(words[3]), KV_HEADS);
  const treadle_tensor v = load("v", atoi(words[3]), KV_HEADS);
  const treadle_tensor out = load("q", atoi(words[2]), QUERY_HEADS);
  if (kernels_launch_llama3(&q, &k, &v, NULL, &out, NULL, NULL, NULL, &options) != TREADLE_OK)
    require(0, treadle_last_error());
  save("out", &out);
  return 0;
}
