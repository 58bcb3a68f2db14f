// A queue in shared memory from one warp to its readers: a ring of barriers, a typed message for
// each slot, and perhaps a tile for each.
//
//   writer:  open(); then for each step  acquire(), fill tile(), commit(message); then close()
//   reader:           for each step      wait(), read tile(), release()
#pragma once

#include "templates/kit/KernelBuilder.h"

namespace treadle::templates {

/// Counts one role's steps. Channels that move in step share a cursor.
class Cursor {
public:
  explicit Cursor(KernelBuilder &b) : step_(b.i32(0)) {}

  void advance() { step_ = step_ + 1; }
  Cursor previous() const { return Cursor(step_ - 1); }
  /// In a channel that has `count` steps for each of this cursor's.
  Cursor part(Val index, int count) const { return Cursor(step_ * count + index); }
  /// 0 and 1 in turn.
  Val parity() const { return step_ & 1; }
  Variables variables() { return step_; }

private:
  template <typename Message>
  friend class Channel;
  explicit Cursor(Val step) : step_(step) {}

  Val step_;
};

struct ChannelShape {
  int slots;
  /// How many teams release each slot.
  int readers;
  /// Slots with the filler and no tile, before the writer's first step and after its last. A reader
  /// finds the one before at `Cursor::previous`, and may take the one after as the end mark.
  bool leads = false;
  bool trails = false;
};

/// A `Message` has `variables()`, which lists the i32 values that are sent.
template <typename Message>
class Channel {
public:
  /// `filler` also gives a received message the parts that are not sent.
  Channel(KernelBuilder &b, ChannelShape shape, Message filler, Val tiles = {})
      : b_(b), shape_(shape), filler_(filler), tiles_(tiles),
        ring_(b.ring(shape.slots, filler.variables().size(), shape.readers)) {}

  class Slot {
  public:
    /// The slot's number.
    Val index() const { return step_ % channel_.shape_.slots; }
    Val tile() const { return b_.slot(channel_.tiles_, index()); }

    void acquire(Here here = Here::current()) const { b_.acquire(channel_.ring_, step_, here); }
    /// Readers get it once `bytes` have come by `copyBox`.
    void commit(Message message, int bytes = 0, Here here = Here::current()) const {
      b_.commit(channel_.ring_, step_, bytes, message.variables(), here);
    }
    void copyBox(Val map, llvm::ArrayRef<Val> coordinates, Val target, bool readOnce = false,
                 Here here = Here::current()) const {
      b_.copyBox(map, coordinates, target, channel_.ring_, step_, readOnce, here);
    }

    Message wait(Here here = Here::current()) const {
      Message message = channel_.filler_;
      b_.wait(channel_.ring_, step_, message.variables(), here);
      return message;
    }
    void release(int threads, Here here = Here::current()) const {
      b_.release(channel_.ring_, step_, threads, here);
    }

  private:
    friend Channel;
    Slot(const Channel &channel, Val step) : b_(channel.b_), channel_(channel), step_(step) {}

    KernelBuilder &b_;
    const Channel &channel_;
    Val step_;
  };

  Slot operator[](const Cursor &cursor) const {
    return {*this, cursor.step_ + (shape_.leads ? 1 : 0)};
  }
  const Message &filler() const { return filler_; }

  void open(Here here = Here::current()) const {
    if (shape_.leads)
      sendFiller({*this, b_.i32(0)}, here);
  }
  void close(const Cursor &end, Here here = Here::current()) const {
    if (shape_.trails)
      sendFiller((*this)[end], here);
  }

private:
  void sendFiller(const Slot &slot, Here here) const {
    slot.acquire(here);
    slot.commit(filler_, 0, here);
  }

  KernelBuilder &b_;
  ChannelShape shape_;
  Message filler_;
  Val tiles_, ring_;
};

} // namespace treadle::templates
