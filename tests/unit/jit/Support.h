#pragma once

#include "treadle/treadle.h"

#include <gtest/gtest.h>

#include <filesystem>

namespace treadle::test {

/// A contiguous host tensor over `data`.
template <typename T>
Tensor view(std::vector<T> &data, DType dtype, std::initializer_list<int64_t> shape) {
  Tensor tensor{.data = data.data(), .dtype = dtype, .rank = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--])
    tensor.strides[axis] = stride;
  EXPECT_EQ(stride, std::ssize(data));
  return tensor;
}

inline Tensor view(std::vector<float> &data, std::initializer_list<int64_t> shape) {
  return view(data, DType::F32, shape);
}

/// The message of an error, or "no error".
template <typename T>
std::string messageOf(const Result<T> &result) {
  return result ? "no error" : result.error().message();
}

inline testing::AssertionResult mentions(const std::string &text, std::string_view part) {
  if (text.find(part) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
}

/// Gives each test an empty folder.
class InFolder : public testing::Test {
protected:
  InFolder() {
    if (!mkdtemp(folder.data()))
      throw std::runtime_error("cannot make " + folder);
  }
  ~InFolder() override { std::filesystem::remove_all(folder); }

  std::string folder = testing::TempDir() + "treadle-jit-XXXXXX";
};

} // namespace treadle::test
