// From an `attention` declaration to `attn.attention`.
#include "compiler/frontend/Kernel.h"
#include "compiler/frontend/Regions.h"
#include "compiler/frontend/Weights.h"

#include <fmt/format.h>

#include <cmath>

namespace treadle::frontend {
namespace {

constexpr std::string_view implicitArguments[] = {"q_starts",   "q_lens",    "kv_starts",
                                                  "kv_lens",    "out",       "lse",
                                                  "page_table", "max_q_len", "batch_invariant"};
constexpr std::string_view partsOfCache[] = {"k_rest", "k_steps", "v_steps"};

class AttentionBuilder {
public:
  AttentionBuilder(Evaluator &evaluator, const Declaration &declaration, const Overrides &overrides)
      : evaluator_(evaluator), graph_(evaluator.graph), declaration_(declaration),
        kernel_(evaluator, declaration, overrides) {}

  void build(mlir::OpBuilder &builder) {
    createOp(builder);
    kernel_.given.values = {{"request", evaluator_.coordinate(attn::Coordinate::Request)},
                            {"channel", evaluator_.coordinate(attn::Coordinate::Channel)},
                            {"out", Scalar::of(graph_.make<attn::WeightedSumOp>())}};
    WeightsBuilder weights(evaluator_, op_);
    evaluator_.runBody(kernel_.scope,
                       {"query", "key", "value", "keys", "keep", "score", "weights", "output",
                        "result", "precision"},
                       [&](const Statement &clause) { addClause(clause, weights); });
    kernel_.enforce(attn::checkKeyList(op_));
    weights.finish();
    if (!results_.empty()) {
      op_.setResultNamesAttr(graph_.types().getStrArrayAttr(resultNames_));
      fillRegion(graph_, op_.getRowResults(), results_);
    }
    if (op_.getScore().empty()) {
      const Scalar root = Scalar::ofReal(std::sqrt(static_cast<double>(op_.getQ().getDim())));
      const Scalar dot = Scalar::of(graph_.make<attn::DotOp>());
      fill("score", op_.getScore(), evaluator_.arithmetic.binary("/", dot, root).ir);
    }
  }

private:
  const ParameterSyntax &required(std::string_view name) const {
    for (const ParameterSyntax &parameter : declaration_.parameters)
      if (parameter.name.text == name)
        return parameter;
    reject(declaration_.name, fmt::format("'{}' has no parameter {}", declaration_.name.text, name),
           fmt::format("attention needs q, k and v, such as {}: bf16[32, 128]", name));
  }

  attn::HeadsAttr heads(const ParameterSyntax &parameter) {
    const attn::ParameterAttr tensor = kernel_.tokenTensor(parameter);
    if (tensor.getShape().size() != 2)
      reject(parameter.name,
             fmt::format("'{}' must have the axes [heads, dim]", parameter.name.text),
             "leave out the batch and token axes: the storage kind implies them");
    return attn::HeadsAttr::get(
        graph_.context(), attn::symbolizeStorage(parameter.storage).value_or(attn::Storage::Dense),
        tensor.getElement(), tensor.getShape()[0], tensor.getShape()[1], tensor.getPageSize());
  }

  /// With the channels of `q_rest`.
  attn::HeadsAttr queries() {
    const attn::HeadsAttr q = heads(required("q"));
    if (queryRest_ == nullptr)
      return q;
    const attn::HeadsAttr rest = heads(*queryRest_);
    if (rest.getStorage() != q.getStorage() || rest.getElement() != q.getElement() ||
        rest.getCount() != q.getCount() || rest.getDim() < 1)
      reject(queryRest_->name,
             "'q_rest' must have the storage kind, dtype and heads of q, and some channels",
             "it holds the last channels of each query");
    if (q.getDim() % 64 != 0)
      reject(queryRest_->name, "with 'q_rest', the head dim of q must be a multiple of 64",
             "pass Q as one tensor");
    return attn::HeadsAttr::get(graph_.context(), q.getStorage(), q.getElement(), q.getCount(),
                                q.getDim() + rest.getDim(), q.getPageSize());
  }

  /// Null unless it is declared. With no storage kind such a name is a table's.
  const ParameterSyntax *besideKeys(std::string_view name) const {
    for (const ParameterSyntax &parameter : declaration_.parameters)
      if (parameter.name.text == name && !parameter.storage.empty())
        return &parameter;
    return nullptr;
  }

  /// It may leave out a page size that k pins.
  attn::ParameterAttr storedLike(const ParameterSyntax &parameter, attn::HeadsAttr k) {
    const attn::ParameterAttr tensor = kernel_.tokenTensor(parameter);
    if (attn::symbolizeStorage(parameter.storage) != k.getStorage() ||
        (tensor.getPageSize() != 0 && tensor.getPageSize() != k.getPageSize()))
      reject(parameter.name, fmt::format("k and '{}' are stored differently", parameter.name.text),
             "give both the same storage kind and page size");
    return tensor;
  }

  /// With the channels of `k_rest`.
  attn::HeadsAttr keys(attn::HeadsAttr q) {
    const attn::HeadsAttr k = heads(required("k"));
    const ParameterSyntax *declared = besideKeys("k_rest");
    if (declared == nullptr)
      return k;
    storedLike(*declared, k);
    const attn::HeadsAttr rest = heads(*declared);
    if (rest.getElement() != q.getElement() || rest.getCount() != k.getCount() || rest.getDim() < 1)
      reject(declared->name, "'k_rest' must have the dtype of q, the heads of k, and some channels",
             "it holds the last channels of each key");
    return attn::HeadsAttr::get(graph_.context(), k.getStorage(), k.getElement(), k.getCount(),
                                k.getDim() + rest.getDim(), k.getPageSize());
  }

  mlir::DenseI32ArrayAttr axesOfSteps(std::string_view name, attn::HeadsAttr k) {
    const ParameterSyntax *declared = besideKeys(name);
    if (declared == nullptr)
      return {};
    const attn::ParameterAttr steps = storedLike(*declared, k);
    if (!steps.getElement().isF32())
      reject(declared->element->place, fmt::format("'{}' must hold f32", name),
             "a stored element means itself times its step");
    return graph_.types().getDenseI32ArrayAttr(llvm::to_vector_of<int32_t>(steps.getShape()));
  }

  attn::HeadsAttr sliceOfKeys(const ParameterSyntax &v, attn::HeadsAttr k) {
    if (v.element->place.text != "k" || !v.storage.empty() || v.fallback != nullptr)
      reject(v.name, "v can only be a plain slice of k", "write v: k[:512]");
    const Scalar dim = evaluator_.constant(*v.sliceEnd, kernel_.scope, DType::I32, "V's head dim");
    return attn::HeadsAttr::get(graph_.context(), k.getStorage(), k.getElement(), k.getCount(),
                                dim.integer, k.getPageSize());
  }

  mlir::Type outType() {
    const mlir::Type type = evaluator_.dtype(*declaration_.outType, kernel_.scope);
    if (!attn::isHeadElement(type) && !type.isF32())
      reject(declaration_.outType->place, "the output cannot have this dtype",
             "it is f16, bf16, f32, e4m3, e5m2 or i8");
    return type;
  }

  /// Binds every parameter's name, and gives the scalars and tables.
  mlir::ArrayAttr declareParameters() {
    llvm::SmallVector<mlir::Attribute> declared;
    for (const ParameterSyntax &parameter : declaration_.parameters) {
      const std::string_view name = parameter.name.text;
      if (name == "q" || name == "k" || name == "v") {
        kernel_.scope.declare(parameter.name, Heads{name[0]});
        continue;
      }
      if (name == "q_rest" && !parameter.storage.empty()) {
        queryRest_ = &parameter;
        continue;
      }
      if (llvm::is_contained(partsOfCache, name) && !parameter.storage.empty()) {
        if (&parameter != besideKeys(name))
          reject(parameter.name, fmt::format("'{}' is declared twice", name), "remove one");
        continue;
      }
      if (llvm::is_contained(implicitArguments, name))
        reject(parameter.name,
               fmt::format("'{}' is an argument that attention declares itself", name),
               "remove it, or choose another name");
      if (!parameter.storage.empty())
        reject(parameter.name, fmt::format("'{}' cannot be {}", name, parameter.storage),
               "only q, k, v, q_rest, k_rest, k_steps and v_steps have a storage kind; write _ for "
               "a table's axis of any size");
      if (besideKeys(name) != nullptr)
        reject(parameter.name, fmt::format("'{}' is declared twice", name), "remove one");
      if (const attn::ParameterAttr attribute = kernel_.declare(parameter))
        declared.push_back(attribute);
    }
    return graph_.types().getArrayAttr(declared);
  }

  void createOp(mlir::OpBuilder &builder) {
    const mlir::ArrayAttr parameters = declareParameters();
    const attn::HeadsAttr q = queries();
    const attn::HeadsAttr k = keys(q);
    const bool valuesInKeys = required("v").sliceEnd != nullptr;
    const attn::HeadsAttr v = valuesInKeys ? sliceOfKeys(required("v"), k) : heads(required("v"));
    kernel_.enforce(attn::checkHeads(q, k, v, valuesInKeys));
    evaluator_.rowDims = {{"q", q.getDim()}, {"k", k.getDim()}, {"v", v.getDim()}};
    op_ = attn::AttentionOp::create(
        builder, builder.getUnknownLoc(), llvm::StringRef(declaration_.name.text), q, k, v,
        outType(), valuesInKeys, parameters, mlir::ArrayAttr(), false, mlir::ArrayAttr(),
        mlir::ArrayAttr(), mlir::IntegerAttr(), false, mlir::IntegerAttr(),
        axesOfSteps("k_steps", k), axesOfSteps("v_steps", k));
    if (queryRest_ != nullptr)
      op_.setQueryRest(heads(*queryRest_).getDim());
    if (const ParameterSyntax *rest = besideKeys("k_rest"))
      op_.setKeyRest(heads(*rest).getDim());
    kernel_.enforce(attn::checkCache(op_));
  }

  void addClause(const Statement &clause, WeightsBuilder &weights) {
    const std::string_view word = clause.name.text;
    const auto value = [&](const Expr &expr, DType type) {
      return evaluator_.ir(expr, kernel_.scope, type, fmt::format("'{}'", word));
    };
    if (word == "query") {
      if (queryRest_ != nullptr)
        reject(clause.name, "with 'q_rest' there can be no 'query' clause", "pass Q as one tensor");
      const mlir::Value element = value(*clause.value, DType::F32);
      auto stored = element.getDefiningOp<attn::QueryElementOp>();
      if (!stored || stored.getChannel() != evaluator_.coordinate(attn::Coordinate::Channel).ir)
        fill(word, op_.getQuery(), element);
    } else if (word == "key" || word == "value") {
      if (op_.getValuesInKeys())
        reject(clause.name, fmt::format("v is a slice of k, so there can be no '{}' clause", word),
               "pass v as an argument of its own");
      fill(word, word == "key" ? op_.getKey() : op_.getValue(), value(*clause.value, DType::F32));
    } else if (word == "keys") {
      addKeys(*clause.value);
    } else if (word == "keep") {
      const mlir::Value kept = value(*clause.value, DType::Bool);
      if (kept != evaluator_.arithmetic.ir(Scalar::ofBool(true)))
        fill(word, op_.getKeep(), kept);
    } else if (word == "score") {
      fill(word, op_.getScore(), value(*clause.value, DType::F32));
    } else if (word == "output") {
      const mlir::Value element = value(*clause.value, DType::F32);
      if (!element.getDefiningOp<attn::WeightedSumOp>())
        fill(word, op_.getOutput(), element);
    } else if (word == "result") {
      addResult(clause);
    } else if (word == "precision") {
      setPrecision(clause.value->place);
    } else {
      weights.addClause(clause, kernel_.scope);
    }
  }

  void setPrecision(Place word) {
    op_.setEightBit(word.text == R"("8bit")");
    if (!op_.getEightBit() && word.text != R"("exact")")
      reject(word, "there is no such precision", R"(it is "exact" or "8bit")");
  }

  void addKeys(const Expr &list) {
    if (list.kind != Expr::Kind::Series)
      reject(list.place, "'keys' must be a list of positions",
             "write one such as: keys chosen[q.row, n] for n < size(chosen, 1)");
    Scope ofEntry{&declaration_, &kernel_.scope};
    ofEntry.declare(list.place, evaluator_.coordinate(attn::Coordinate::Entry));
    const std::array values{
        evaluator_.subscript(*list.operands[0], ofEntry, "the position of a key"),
        evaluator_.subscript(*list.operands[1], kernel_.scope, "the length of a list")};
    fill("keys", op_.getKeys(), llvm::ArrayRef(values));
    if (const auto broken = attn::checkKeyList(op_))
      reject(list.operands[1]->place, broken->message, broken->remedy);
  }

  void addResult(const Statement &clause) {
    const std::string_view name = clause.member.text;
    const auto isNamed = [&](const ParameterSyntax &other) { return other.name.text == name; };
    if (llvm::is_contained(implicitArguments, name) || name == "stream" || name == "workspace" ||
        llvm::any_of(declaration_.parameters, isNamed) ||
        llvm::is_contained(resultNames_, llvm::StringRef(name)))
      reject(clause.member, fmt::format("there is already an argument '{}'", name),
             "choose another name");
    results_.push_back(evaluator_.ir(*clause.value, kernel_.scope, DType::F32, "a result"));
    checkPlaces(graph_, "result", "result", results_.back());
    resultNames_.emplace_back(name);
  }

  void fill(std::string_view word, mlir::Region &region, mlir::ValueRange values) {
    checkPlaces(graph_, word, word, values);
    fillRegion(graph_, region, values);
  }

  Evaluator &evaluator_;
  Graph &graph_;
  const Declaration &declaration_;
  KernelBuilder kernel_;
  attn::AttentionOp op_;
  const ParameterSyntax *queryRest_ = nullptr;
  llvm::SmallVector<llvm::StringRef> resultNames_;
  llvm::SmallVector<mlir::Value> results_;
};

} // namespace

void buildAttention(Evaluator &evaluator, const Declaration &kernel, const Overrides &overrides,
                    mlir::OpBuilder &builder) {
  AttentionBuilder(evaluator, kernel, overrides).build(builder);
}

} // namespace treadle::frontend
