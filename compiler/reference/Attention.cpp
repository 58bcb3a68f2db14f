#include "compiler/reference/Attention.h"

#include "dialect/attn/Queries.h"
#include "runtime/support/Checkpoint.h"

#include <cmath>
#include <numeric>

namespace treadle::compiler::reference {
namespace {

using attn::Coordinate;
using attn::Storage;

constexpr int64_t keysPerCheckpoint = 1024;

} // namespace

std::vector<int64_t> listedKeys(ScalarProgram &keys, int64_t length) {
  keys.run();
  const int64_t entries = std::clamp<int64_t>(keys.integer(1), 0, attn::maxListLength);
  keys.sweep(Coordinate::Entry, entries);
  keys.run();
  std::vector<int64_t> positions;
  for (int64_t entry = 0; entry < entries; ++entry)
    if (const int64_t position = keys.integer(0, entry); position >= 0 && position < length)
      positions.push_back(position);
  return positions;
}

Attention::Attention(attn::AttentionOp op, const NamedArguments &arguments,
                     const ReferenceHooks &hooks)
    : op_(op), arguments_(arguments), hooks_(hooks), q_(*find("q")), k_(*find("k")),
      v_(op.getValuesInKeys() ? k_ : *find("v")),
      raggedQ_(op.getQ().getStorage() == Storage::Ragged), query_(op.getQ().getDim()),
      sums_(op.getV().getDim()) {
  const auto compile = [&](std::optional<ScalarProgram> &program, mlir::Region &region) {
    if (!region.empty())
      programs_.push_back(&program.emplace(region, arguments));
  };
  compile(queryProgram_, op.getQuery());
  compile(keyProgram_, op.getKey());
  compile(valueProgram_, op.getValue());
  compile(list_, op.getKeys());
  compile(keep_, op.getKeep());
  compile(score_, op.getScore());
  compile(scale_, op.getScale());
  compile(sink_, op.getSink());
  compile(dropout_, op.getDropout());
  compile(output_, op.getOutput());
  compile(results_, op.getRowResults());
  reductions_ = op.keyReductions();
  if (!op.getWeights().empty())
    for (const mlir::Value term : op.getWeights().front().getTerminator()->getOperands())
      termPrograms_.emplace_back(term, arguments);
  llvm::append_range(programs_, llvm::make_pointer_range(termPrograms_));
}

void Attention::run() {
  int64_t batch = q_.shape[0];
  const bool hasStarts = find("q_starts") != nullptr;
  if (hasStarts)
    batch = find("q_lens") != nullptr ? find("q_lens")->shape[0] : find("q_starts")->shape[0] - 1;
  else if (raggedQ_)
    batch = 1;
  for (request_ = 0; request_ < batch; ++request_) {
    queries_ = hasStarts ? raggedSpan(q_, "q_starts", "q_lens") : Span{0, q_.shape[q_.rank - 3]};
    keys_ = keySpan();
    set(Coordinate::Request, request_);
    set(Coordinate::QStart, queries_.start);
    set(Coordinate::QLen, queries_.length);
    set(Coordinate::KvStart, keys_.start);
    set(Coordinate::KvLen, keys_.length);
    runRequest();
  }
}

void Attention::set(Coordinate which, int64_t value) {
  for (ScalarProgram *program : programs_)
    program->set(which, value);
}

Attention::Span Attention::raggedSpan(const Tensor &tensor, std::string_view startsName,
                                      std::string_view lensName) const {
  const Tensor &starts = *find(startsName);
  const int64_t given = indexAt(starts, {{request_}});
  const int64_t length = find(lensName) != nullptr ? indexAt(*find(lensName), {{request_}})
                                                   : indexAt(starts, {{request_ + 1}}) - given;
  const int64_t start = std::clamp<int64_t>(given, 0, tensor.shape[0]);
  return {start, std::clamp<int64_t>(length, 0, tensor.shape[0] - start)};
}

Attention::Span Attention::keySpan() {
  const Storage storage = op_.getK().getStorage();
  if (storage == Storage::Ragged)
    return raggedSpan(k_, "kv_starts", "kv_lens");
  if (storage == Storage::Indexed)
    return {0, k_.shape[0] * k_.shape[1]};
  int64_t capacity = k_.shape[1];
  if (storage == Storage::Paged)
    capacity *= k_.shape[0] == 0 ? 0 : find("page_table")->shape[1];
  const Tensor *lens = find("kv_lens");
  return {0, lens != nullptr ? std::clamp<int64_t>(indexAt(*lens, {{request_}}), 0, capacity)
                             : capacity};
}

Indices Attention::keyIndices(int64_t key, int64_t head) {
  const Storage storage = op_.getK().getStorage();
  if (storage == Storage::Dense)
    return {request_, key, head};
  if (storage == Storage::Ragged)
    return {keys_.start + key, head};
  if (storage == Storage::Indexed)
    return {key / k_.shape[1], key % k_.shape[1], head};
  const int64_t page = indexAt(*find("page_table"), {{request_, key / k_.shape[1]}});
  return {std::clamp<int64_t>(page, 0, k_.shape[0] - 1), key % k_.shape[1], head};
}

void Attention::runOnKeys(ScalarProgram &program) const {
  if (list_)
    program.setLanes(Coordinate::KPos, listed_);
  else
    program.sweep(Coordinate::KPos, keys_.length);
  program.run();
}

void Attention::apply(ScalarProgram &clause, std::span<double> row) {
  clause.setStoredRow(row);
  clause.sweep(Coordinate::Channel, std::ssize(row));
  clause.run();
  for (size_t channel = 0; channel < row.size(); ++channel)
    row[channel] = clause.real(0, channel);
}

void Attention::loadKey(const Tensor &tensor, std::optional<ScalarProgram> &clause, int64_t key,
                        int64_t head, std::span<double> row) {
  Indices at = keyIndices(key, head);
  const bool isOfK = &tensor == &k_;
  const size_t dim = isOfK ? op_.storedKeyDim() : op_.getV().getDim();
  const std::span stored = row.first(std::min(dim, row.size()));
  if (attn::isNibble((isOfK ? op_.getK() : op_.getV()).getElement()))
    loadNibbles(tensor, at, stored);
  else
    loadRow(tensor, at, stored);
  if (row.size() > dim)
    loadRow(*find("k_rest"), at, row.subspan(dim));
  if (const auto axes = isOfK ? op_.getKeySteps() : op_.getValueSteps()) {
    llvm::SmallVector<double> steps(axes->size() == 2 ? axes->back() : 1);
    const Tensor &all = *find(isOfK ? "k_steps" : "v_steps");
    if (axes->size() == 2)
      loadRow(all, at, steps);
    else
      steps.front() = loadElement(all.dtype, addressOf(all, at));
    for (size_t channel = 0; channel < stored.size(); ++channel)
      stored[channel] *= steps[channel * steps.size() / dim];
  }
  if (!clause)
    return;
  clause->set(Coordinate::KHead, head);
  clause->set(Coordinate::KPos, key);
  apply(*clause, row);
}

void Attention::gatherKeysAndValues(int64_t head) {
  const size_t dim = query_.size();
  const size_t valueDim = sums_.size();
  keyRows_.resize(visitedKeys() * dim);
  valueRows_.resize(visitedKeys() * valueDim);
  for (int64_t key = 0; key < visitedKeys(); ++key) {
    if (key % keysPerCheckpoint == 0)
      checkpoint();
    loadKey(k_, keyProgram_, positionOf(key), head, std::span(keyRows_).subspan(key * dim, dim));
    loadKey(v_, valueProgram_, positionOf(key), head,
            std::span(valueRows_).subspan(key * valueDim, valueDim));
  }
}

void Attention::runRequest() {
  const int64_t group = op_.getQ().getCount() / op_.getK().getCount();
  int64_t gathered = -1;
  for (int64_t head = 0; head < op_.getQ().getCount(); ++head) {
    for (int64_t row = 0; row < queries_.length; ++row) {
      if (!wants(queries_.start + row, head))
        continue;
      set(Coordinate::KHead, head / group);
      set(Coordinate::QHead, head);
      set(Coordinate::QRow, row);
      set(Coordinate::QPos, keys_.length - queries_.length + row);
      if (list_)
        listed_ = listedKeys(*list_, keys_.length);
      if (std::exchange(gathered, head / group) != head / group || list_)
        gatherKeysAndValues(gathered);
      runRow(queries_.start + row, head);
    }
    if ((head + 1) % group == 0)
      finishKeys(head / group);
  }
}

double Attention::valueOf(std::optional<ScalarProgram> &program, double ifAbsent) {
  if (!program)
    return ifAbsent;
  program->run();
  return program->real();
}

void Attention::loadQuery(const Indices &at) {
  loadRow(q_, at, std::span(query_).first(op_.storedQueryDim()));
  if (op_.getQueryRest())
    loadRow(*find("q_rest"), at, std::span(query_).subspan(op_.storedQueryDim()));
  if (queryProgram_)
    apply(*queryProgram_, query_);
}

double Attention::logit(size_t lane, double scale) const {
  const double score = score_.value().real(0, lane);
  return score == hidden ? hidden : score * scale;
}

void Attention::computeLogits(double scale) {
  dots_.assign(visitedKeys(), 0);
  logits_.assign(visitedKeys(), hidden);
  if (keep_)
    runOnKeys(*keep_);
  const auto kept = [&](size_t key) { return !keep_ || keep_->integer(0, key) != 0; };
  for (size_t key = 0; key < dots_.size(); ++key)
    if (kept(key))
      dots_[key] =
          std::transform_reduce(query_.begin(), query_.end(), &keyRows_[key * query_.size()], 0.0);
  ScalarProgram &score = score_.value();
  score.setProducts(dots_);
  runOnKeys(score);
  for (size_t key = 0; key < dots_.size(); ++key)
    if (kept(key))
      logits_[key] = logit(key, scale);
}

double Attention::softmax(double sink) {
  const double top = std::accumulate(logits_.begin(), logits_.end(), sink,
                                     [](double a, double b) { return std::max(a, b); });
  const auto mass = [&](double logit) { return logit == hidden ? 0 : std::exp(logit - top); };
  weights_.resize(logits_.size());
  std::ranges::transform(logits_, weights_.begin(), mass);
  const double total =
      op_.hasSoftmax() ? std::accumulate(weights_.begin(), weights_.end(), mass(sink)) : 1;
  sinkWeight_ = sink == hidden ? 0 : mass(sink) / total;
  std::ranges::fill(sums_, 0);
  for (size_t key = 0; key < weights_.size(); ++key) {
    if (logits_[key] == hidden)
      continue;
    weights_[key] /= total;
    const double weight = weights_[key] * factorOf(key);
    const double *values = &valueRows_[key * sums_.size()];
    for (size_t channel = 0; channel < sums_.size(); ++channel)
      sums_[channel] += weight * values[channel];
  }
  return top + std::log(total);
}

void Attention::computeBoosts() {
  boosts_.assign(visitedKeys(), 1);
  if (!dropout_)
    return;
  runOnKeys(*dropout_);
  for (size_t key = 0; key < boosts_.size(); ++key)
    boosts_[key] = dropout_->integer(0, key) != 0 ? dropout_->real(1) : 0;
}

void Attention::computeTerms() {
  terms_.clear();
  for (ScalarProgram &program : termPrograms_) {
    program.setProducts(dots_);
    runOnKeys(program);
    std::vector<double> &values = terms_.emplace_back();
    for (size_t key = 0; key < logits_.size(); ++key)
      values.push_back(logits_[key] == hidden ? 0 : program.real(0, key));
  }
}

void Attention::reduceTerms() {
  using enum attn::KeyReduction;
  rowValues_.clear();
  for (const auto [index, kind] : llvm::enumerate(reductions_)) {
    double value = kind == Max ? hidden : 0;
    for (const auto [term, logit, weight] : llvm::zip_equal(terms_[index + 1], logits_, weights_))
      if (logit != hidden)
        value = kind == Max ? std::fmax(value, term) : value + term * (kind == Sum ? 1 : weight);
    rowValues_.push_back(value);
  }
}

std::vector<double> Attention::runLastClauses(std::span<const double> rowValues) {
  if (output_) {
    output_->sweep(Coordinate::Channel, std::ssize(sums_));
    output_->setProducts(sums_);
    output_->setRowValues(rowValues);
    output_->run();
  }
  std::vector<double> values;
  if (results_) {
    results_->setRowValues(rowValues);
    results_->run();
    for (size_t index = 0; index < op_.getResultNamesAttr().size(); ++index)
      values.push_back(results_->real(index));
  }
  return values;
}

void Attention::runRow(int64_t token, int64_t head) {
  checkpoint();
  const Indices at = queryIndices(token, head);
  loadQuery(at);
  const double scale = valueOf(scale_, 1);
  computeLogits(scale);
  computeBoosts();
  computeTerms();
  const double logSum = softmax(valueOf(sink_, hidden));
  reduceTerms();
  resultValues_ = runLastClauses(rowValues_);
  finishRow(token, head, scale, logSum);
}

void Attention::finishRow(int64_t token, int64_t head, double scale, double logSum) {
  Indices at = queryIndices(token, head);
  if (const Tensor *lse = find("lse"))
    storeElement(lse->dtype, addressOf(*lse, at), logSum);
  for (const auto [name, value] : llvm::zip_equal(op_.rowResultNames(), resultValues_))
    if (const Tensor *result = find(name))
      storeElement(result->dtype, addressOf(*result, at), value);
  const Tensor &out = *find("out");
  for (at.push_back(0); at.back() < std::ssize(sums_); ++at.back())
    storeElement(out.dtype, addressOf(out, at),
                 output_ ? output_->real(0, at.back()) : sums_[at.back()]);
  if (hooks_.observe)
    hooks_.observe(describeRow(token, head, scale));
}

std::vector<double> Attention::outputs() const {
  std::vector<double> all = sums_;
  for (size_t channel = 0; output_ && channel < all.size(); ++channel)
    all[channel] = output_->real(0, channel);
  return all;
}

AttentionRow Attention::describeRow(int64_t token, int64_t head, double scale) {
  const auto logitAt = [this, scale](int64_t key, double dot) {
    ScalarProgram &score = score_.value();
    score.set(Coordinate::KPos, positionOf(key));
    score.setProducts({&dot, 1});
    score.run();
    return logit(0, scale);
  };
  const auto outputsWith = [this](int64_t channel, double sum) {
    const double own = std::exchange(sums_[channel], sum);
    runLastClauses(rowValues_);
    sums_[channel] = own;
    return outputs();
  };
  const bool mixesChannels = !op_.getOutput().getOps<attn::ReduceOp>().empty();
  const auto outputAt = [this, outputsWith, mixesChannels](int64_t channel, double sum) {
    if (mixesChannels)
      return outputsWith(channel, sum)[channel];
    if (output_) {
      output_->set(Coordinate::Channel, channel);
      output_->setProducts({&sum, 1});
      output_->setRowValues(rowValues_);
    }
    return valueOf(output_, sum);
  };
  const auto termAt = [this](size_t term, int64_t key, double dot) {
    ScalarProgram &program = termPrograms_[term];
    program.set(Coordinate::KPos, positionOf(key));
    program.setProducts({&dot, 1});
    program.run();
    return program.real();
  };
  const auto finishWith = [this](std::span<const double> rowValues) {
    const std::vector<double> results = runLastClauses(rowValues);
    std::vector<double> all = outputs();
    llvm::append_range(all, results);
    return all;
  };
  return {request_,   token,         head,    query_,     keyRows_,   valueRows_, dots_,
          logits_,    weights_,      boosts_, sums_,      logitAt,    outputAt,   terms_,
          rowValues_, resultValues_, termAt,  finishWith, outputsWith};
}

} // namespace treadle::compiler::reference
