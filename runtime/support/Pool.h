#pragma once

#include <array>
#include <atomic>
#include <memory>

namespace treadle {

/// Lends each thread an object to work in, with no lock, and no allocation once it is warm. A
/// thread that is alone always gets the same one.
template <typename T>
class Pool {
  struct alignas(64) Place {
    std::atomic<bool> taken = false;
    std::unique_ptr<T> object;
  };

public:
  class Loan {
  public:
    /// `argument` is for T's constructor, should a new one be needed.
    template <typename Argument>
    Loan(Pool &pool, const Argument &argument) : place_(pool.take()) {
      std::unique_ptr<T> &owner = place_ ? place_->object : spare_;
      if (!owner)
        owner = std::make_unique<T>(argument);
      object_ = owner.get();
    }

    T &operator*() const { return *object_; }
    T *operator->() const { return object_; }

  private:
    struct GiveBack {
      void operator()(Place *place) const { place->taken.store(false, std::memory_order_release); }
    };

    std::unique_ptr<Place, GiveBack> place_;
    std::unique_ptr<T> spare_;
    T *object_;
  };

private:
  Place *take() {
    for (Place &place : places_)
      if (!place.taken.load(std::memory_order_relaxed) &&
          !place.taken.exchange(true, std::memory_order_acquire))
        return &place;
    return nullptr;
  }

  std::array<Place, 32> places_;
};

} // namespace treadle
