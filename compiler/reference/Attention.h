// Attention in f64, a row at a time.
#pragma once

#include "compiler/reference/Reference.h"
#include "compiler/reference/ScalarProgram.h"

namespace treadle::compiler::reference {

/// The positions in a query's list, less those outside its request of `length` keys. `keys` is the
/// program of that region, and has the query's coordinates.
std::vector<int64_t> listedKeys(ScalarProgram &keys, int64_t length);

class Attention {
public:
  Attention(attn::AttentionOp op, const NamedArguments &arguments, const ReferenceHooks &hooks);
  virtual ~Attention() = default;

  void run();

protected:
  static constexpr double hidden = -std::numeric_limits<double>::infinity();

  /// A request's tokens in one tensor, after clamping.
  struct Span {
    int64_t start = 0;
    int64_t length = 0;
  };

  virtual bool wants(int64_t token, int64_t head) {
    return !hooks_.wants || hooks_.wants(request_, token, head);
  }
  /// Stores the results. Every program has just run for this row.
  virtual void finishRow(int64_t token, int64_t head, double scale, double logSum);
  /// After the last row that reads the gathered keys of this KV head.
  virtual void finishKeys(int64_t /*head*/) {}

  /// Replaces a stored `row` by what its clause makes of it.
  static void apply(ScalarProgram &clause, std::span<double> row);
  /// Loads what a row of K or V means, and applies its clause if there is one.
  void loadKey(const Tensor &tensor, std::optional<ScalarProgram> &clause, int64_t key,
               int64_t head, std::span<double> row);
  const Tensor *find(std::string_view name) const { return findTensor(arguments_, name); }
  Indices queryIndices(int64_t token, int64_t head) const {
    return raggedQ_ ? Indices{token, head} : Indices{request_, token, head};
  }
  double factorOf(size_t key) const { return boosts_[key] * (terms_.empty() ? 1 : terms_[0][key]); }
  Indices keyIndices(int64_t key, int64_t head);
  /// Its functions run the programs of `score`, `weights` and `output` on other lanes.
  AttentionRow describeRow(int64_t token, int64_t head, double scale);

  attn::AttentionOp op_;
  const NamedArguments &arguments_;
  const ReferenceHooks &hooks_;
  const Tensor &q_, &k_, &v_;
  bool raggedQ_;
  std::optional<ScalarProgram> queryProgram_, keyProgram_, valueProgram_, list_, keep_, score_,
      scale_, sink_, dropout_, output_, results_;
  /// One for each value of the `weights` region.
  std::vector<ScalarProgram> termPrograms_;
  llvm::SmallVector<attn::KeyReduction> reductions_;

  int64_t request_ = 0;
  Span queries_, keys_;
  std::vector<double> query_, sums_, keyRows_, valueRows_, dots_, logits_, weights_, boosts_;
  std::vector<std::vector<double>> terms_;
  std::vector<double> rowValues_, resultValues_;
  double sinkWeight_ = 0;

private:
  void set(attn::Coordinate which, int64_t value);
  Span raggedSpan(const Tensor &tensor, std::string_view startsName,
                  std::string_view lensName) const;
  Span keySpan();
  /// A row visits all of its request's keys, or those in its list.
  int64_t visitedKeys() const { return list_ ? std::ssize(listed_) : keys_.length; }
  int64_t positionOf(int64_t visited) const { return list_ ? listed_[visited] : visited; }
  void runOnKeys(ScalarProgram &program) const;
  void gatherKeysAndValues(int64_t head);
  void runRequest();
  void runRow(int64_t token, int64_t head);
  static double valueOf(std::optional<ScalarProgram> &program, double ifAbsent);
  void loadQuery(const Indices &at);
  /// Of one of the score program's lanes, before the mask.
  double logit(size_t lane, double scale) const;
  void computeLogits(double scale);
  void computeBoosts();
  void computeTerms();
  void reduceTerms();
  /// Runs `output` and the results on these row values, and gives the latter.
  std::vector<double> runLastClauses(std::span<const double> rowValues);
  /// What `output` gave in its last run on the whole row.
  std::vector<double> outputs() const;
  /// Fills the weights and the sums, and gives the log-sum-exp.
  double softmax(double sink);

  std::vector<ScalarProgram *> programs_;
  std::vector<int64_t> listed_;
};

} // namespace treadle::compiler::reference
