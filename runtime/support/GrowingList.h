#pragma once

#include "runtime/support/ForkSafeLock.h"

#include <atomic>
#include <memory>

namespace treadle {

/// A list that threads search with no lock. Items stay in place until the list is destroyed.
template <typename T>
class GrowingList {
public:
  GrowingList() = default;
  GrowingList(const GrowingList &) = delete;
  GrowingList &operator=(const GrowingList &) = delete;

  ~GrowingList() {
    for (std::unique_ptr<Node> node(head_.load()); node;)
      node.reset(node->next);
  }

  template <typename Predicate>
  T *find(const Predicate &matches) const {
    for (Node *node = head_.load(std::memory_order_acquire); node; node = node->next)
      if (matches(*node->item))
        return node->item.get();
    return nullptr;
  }

  template <typename Action>
  void forEach(const Action &action) const {
    find([&](const T &item) {
      action(item);
      return false;
    });
  }

  /// Drops `item` if another thread has added a match meanwhile.
  template <typename Predicate>
  T &add(std::unique_ptr<T> item, const Predicate &matches) {
    const ForkSafeLock lock;
    if (T *earlier = find(matches))
      return *earlier;
    auto *node = new Node{std::move(item), head_.load()};
    head_.store(node, std::memory_order_release);
    ++size_;
    return *node->item;
  }

  size_t size() const { return size_; }

private:
  struct Node {
    std::unique_ptr<T> item;
    Node *next;
  };

  std::atomic<Node *> head_ = nullptr;
  std::atomic<size_t> size_ = 0;
};

} // namespace treadle
