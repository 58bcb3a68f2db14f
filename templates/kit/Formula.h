// Integers that the host computes from a call's arguments. docs/formats.md has their text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace treadle::templates {

class Formula {
public:
  Formula(int64_t constant) : text_(std::to_string(constant)) {}
  /// A scalar argument.
  static Formula scalar(std::string_view name) { return Formula(std::string(name)); }
  static Formula sms() { return scalar("$sms"); }
  /// At least one.
  static Formula smsLess(int count) { return count == 0 ? sms() : max(sms() - count, 1); }

  const std::string &text() const { return text_; }

  friend Formula operator+(const Formula &a, const Formula &b) { return infix(a, "+", b); }
  friend Formula operator-(const Formula &a, const Formula &b) { return infix(a, "-", b); }
  friend Formula operator*(const Formula &a, const Formula &b) { return infix(a, "*", b); }
  friend Formula operator/(const Formula &a, const Formula &b) { return infix(a, "/", b); }
  friend Formula operator%(const Formula &a, const Formula &b) { return infix(a, "%", b); }
  friend Formula operator<=(const Formula &a, const Formula &b) { return infix(a, "<=", b); }
  friend Formula operator>(const Formula &a, const Formula &b) { return infix(a, ">", b); }
  friend Formula operator&&(const Formula &a, const Formula &b) { return infix(a, "&&", b); }
  friend Formula operator||(const Formula &a, const Formula &b) { return infix(a, "||", b); }
  friend Formula operator!(const Formula &a) { return infix(a, "==", 0); }
  friend Formula min(const Formula &a, const Formula &b) { return call("min", a, b); }
  friend Formula max(const Formula &a, const Formula &b) { return call("max", a, b); }
  friend Formula ceilDiv(const Formula &a, const Formula &b) { return call("cdiv", a, b); }
  friend Formula select(const Formula &condition, const Formula &a, const Formula &b) {
    return infix(condition, "? " + a.text_ + " :", b);
  }

private:
  explicit Formula(std::string text) : text_(std::move(text)) {}
  static Formula infix(const Formula &a, const std::string &symbol, const Formula &b) {
    return Formula("(" + a.text_ + " " + symbol + " " + b.text_ + ")");
  }
  static Formula call(const std::string &function, const Formula &a, const Formula &b) {
    return Formula(function + "(" + a.text_ + ", " + b.text_ + ")");
  }

  std::string text_;
};

/// What the host knows of a tensor argument. All of it is 0 for one that was left out.
class TensorArgument {
public:
  explicit TensorArgument(std::string_view name) : name_(name) {}
  /// A tensor that is no argument, such as one in the workspace.
  TensorArgument(Formula address, std::vector<Formula> shape, std::vector<Formula> strides)
      : address_(std::move(address)), shape_(std::move(shape)), strides_(std::move(strides)) {}

  Formula given() const { return Formula::scalar("given(" + name_ + ")"); }
  Formula address() const { return name_.empty() ? address_ : property("address"); }
  Formula itemBytes() const { return property("itemsize"); }
  Formula shape(size_t axis) const {
    return name_.empty() ? shape_[axis] : property("shape[" + std::to_string(axis) + "]");
  }
  /// In bytes.
  Formula stride(size_t axis) const {
    return name_.empty() ? strides_[axis] : property("stride[" + std::to_string(axis) + "]");
  }
  /// The sizes of the first axes.
  std::vector<Formula> leadingShape(size_t axes) const {
    std::vector<Formula> sizes;
    sizes.reserve(axes);
    for (size_t axis = 0; axis < axes; ++axis)
      sizes.push_back(shape(axis));
    return sizes;
  }

private:
  Formula property(const std::string &name) const { return Formula::scalar(name_ + "." + name); }

  std::string name_;
  Formula address_ = 0;
  std::vector<Formula> shape_, strides_;
};

} // namespace treadle::templates
