#include "runtime/artifact/Manifest.h"

#include "runtime/plan/Program.h"

#include <nlohmann/json.hpp>

#include <charconv>
#include <limits>

namespace treadle::runtime {
namespace {

using Json = nlohmann::json;
using Type = LaunchArgument::Type;

constexpr std::array<std::string_view, 5> typeNames{"i32", "i64", "f32", "f64", "tensor_map"};

// Each record's fields are listed once, for a Writer and a Reader alike.

template <typename Visitor, typename Record>
void visitFields(Visitor &visit, Record &record) {
  using T = std::remove_const_t<Record>;
  if constexpr (std::is_same_v<T, Artifact>) {
    visit("key", record.key);
    visit("kernels", record.kernels);
  } else if constexpr (std::is_same_v<T, CompiledKernel>) {
    visit("interface", record.interface);
    visit("variants", record.variants);
  } else if constexpr (std::is_same_v<T, Interface>) {
    visit("name", record.name);
    visit("parameters", record.parameters);
    visit("checks", record.checks);
    visit("traits", record.traits);
    visit("value_checks", record.valueChecks);
  } else if constexpr (std::is_same_v<T, Parameter>) {
    visit("name", record.name);
    visit("is_tensor", record.isTensor);
    visit("dtypes", record.dtypes);
    visit("shape", record.shape);
    visit("optional", record.optional);
    visit("written", record.written);
    visit("result", record.result);
    visit("fallback", record.fallback);
    visit("may_equal", record.mayEqual);
  } else if constexpr (std::is_same_v<T, Check>) {
    visit("holds", record.holds);
    visit("message", record.message);
  } else if constexpr (std::is_same_v<T, ValueCheck>) {
    visit("tensor", record.tensor);
    visit("holds", record.holds);
    visit("message", record.message);
  } else if constexpr (std::is_same_v<T, Trait>) {
    visit("name", record.name);
    visit("value", record.value);
    visit("usual", record.usual);
    visit("labels", record.labels);
  } else if constexpr (std::is_same_v<T, Variant>) {
    visit("target", record.target);
    visit("traits", record.traits);
    visit("schedule", record.schedule);
    visit("plan", record.plan);
    visit("assembler", record.assembler);
    visit("architecture", record.architecture);
    visit.blob("ptx_bytes", record.ptx);
    visit.blob("cubin_bytes", record.cubin);
    visit.blob("log_bytes", record.assemblerLog);
  } else if constexpr (std::is_same_v<T, Plan>) {
    visit("launches", record.launches);
    visit("workspace_bytes", record.workspaceBytes);
    visit.optional("spare_bytes", record.spareBytes);
    visit("counter_bytes", record.counterBytes);
  } else if constexpr (std::is_same_v<T, Launch>) {
    visit("entry", record.entry);
    visit("blocks", record.blocks);
    visit("threads", record.threads);
    visit("shared_bytes", record.sharedBytes);
    visit("cluster_size", record.clusterSize);
    visit("starts_early", record.startsEarly);
    visit("arguments", record.arguments);
  } else {
    visit("type", record.type);
    if (record.type != Type::TensorMap)
      return visit("value", record.value);
    visit("element_bytes", record.tensorMap.elementBytes);
    visit("address", record.tensorMap.address);
    visit("extents", record.tensorMap.extents);
    visit("strides", record.tensorMap.strides);
    visit("box", record.tensorMap.box);
  }
}

template <typename T>
concept Plain = std::is_integral_v<T> || std::is_same_v<T, std::string>;

class Writer {
public:
  /// Code is left out if `blobs` is null.
  explicit Writer(std::string *blobs) : blobs_(blobs) {}

  template <typename T>
  void operator()(const char *name, const T &value) {
    object_[name] = write(value);
  }

  void optional(const char *name, const std::string &value) { (*this)(name, value); }

  void blob(const char *name, const std::string &bytes) {
    if (!blobs_)
      return;
    (*this)(name, bytes.size());
    *blobs_ += bytes;
  }

  template <typename T>
  Json write(const T &value) {
    if constexpr (Plain<T> || std::is_same_v<T, TraitValues>) {
      return value;
    } else {
      Writer fields(blobs_);
      visitFields(fields, value);
      return std::move(fields.object_);
    }
  }

  template <typename T>
  Json write(const std::vector<T> &values) {
    Json array = Json::array();
    for (const T &value : values)
      array.push_back(write(value));
    return array;
  }

  static Json write(DType dtype) { return std::string(nameOf(dtype)); }
  static Json write(Type type) { return std::string(typeNames.at(static_cast<size_t>(type))); }

  static Json write(const Argument &fallback) {
    if (const auto *integer = std::get_if<int64_t>(&fallback))
      return *integer;
    if (const auto *boolean = std::get_if<bool>(&fallback))
      return *boolean;
    const auto *real = std::get_if<double>(&fallback);
    if (!real)
      return nullptr;
    // JSON has no number for "inf", "-inf" and "nan".
    return std::isfinite(*real) ? Json(*real) : Json(std::to_string(*real));
  }

private:
  std::string *blobs_;
  Json object_;
};

class Reader {
public:
  Reader(const Json &object, std::string_view &blobs) : object_(object), blobs_(blobs) {}

  template <typename T>
  void operator()(const char *name, T &value) {
    read(object_.at(name), value);
  }

  /// A field that earlier releases did not write.
  void optional(const char *name, std::string &value) { value = object_.value(name, value); }

  void blob(const char *name, std::string &bytes) {
    int64_t size = 0;
    (*this)(name, size);
    if (size < 0 || size > std::ssize(blobs_))
      invalidPlan("code lies beyond the end");
    bytes = blobs_.substr(0, size);
    blobs_.remove_prefix(size);
  }

private:
  template <typename T>
  void read(const Json &json, T &value) {
    if constexpr (std::is_same_v<T, int> || std::is_same_v<T, int64_t>) {
      if (!json.is_number_integer() || !std::in_range<T>(json.get<int64_t>()))
        invalidPlan("an integer is ill-formed");
      value = static_cast<T>(json.get<int64_t>());
    } else if constexpr (Plain<T>) {
      json.get_to(value);
    } else {
      Reader fields(json, blobs_);
      visitFields(fields, value);
    }
  }

  template <typename T>
  void read(const Json &json, std::vector<T> &values) {
    for (const Json &element : json.get_ref<const Json::array_t &>())
      read(element, values.emplace_back());
  }

  void read(const Json &json, TraitValues &traits) {
    for (const auto &[name, value] : json.get_ref<const Json::object_t &>())
      read(value, traits[name]);
  }

  static void read(const Json &json, DType &dtype) {
    const std::optional<DType> known = parseDType(json.get_ref<const std::string &>());
    if (!known)
      invalidPlan("a dtype is unknown");
    dtype = *known;
  }

  static void read(const Json &json, Type &type) {
    const auto *known = std::ranges::find(typeNames, json.get_ref<const std::string &>());
    if (known == typeNames.end())
      invalidPlan("the type of a kernel parameter is unknown");
    type = static_cast<Type>(known - typeNames.begin());
  }

  static void read(const Json &json, Argument &fallback) {
    if (json.is_boolean())
      fallback = json.get<bool>();
    else if (json.is_number_integer())
      fallback = json.get<int64_t>();
    else if (json.is_string())
      fallback = std::stod(json.get_ref<const std::string &>());
    else if (!json.is_null())
      fallback = json.get<double>();
  }

  const Json &object_;
  std::string_view &blobs_;
};

std::string print(const Json &json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

} // namespace

std::string writeManifest(const Artifact &artifact, std::string &blobs) {
  return print(Writer(&blobs).write(artifact), -1);
}

Artifact readManifest(std::string_view text, std::string_view blobs) {
  const Json json = Json::parse(text);
  Artifact artifact;
  Reader reader(json, blobs);
  visitFields(reader, artifact);
  return artifact;
}

std::string launchPlanJson(const Interface &interface, const Variant &variant) {
  Writer writer(nullptr);
  Json json;
  json["version"] = artifactVersion;
  json["interface"] = writer.write(interface);
  json["variant"] = writer.write(variant);
  return print(json, 2) + "\n";
}

} // namespace treadle::runtime
