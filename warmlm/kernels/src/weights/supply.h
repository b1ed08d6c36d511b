// Brings the experts of a mixture from disk. kernels/experts/packed.py is the other side.
#pragma once

#include <functional>
#include <vector>

namespace warmlm {

// One block's experts. Each has a few *parts*, such as its gate, up and down matrices.
class ExpertSupply {
 public:
  using Use = std::function<void(const std::vector<int>& experts)>;

  virtual ~ExpertSupply() = default;

  // Starts to read what a pass needs. `uses` has the number of rows that chose each expert, and
  // `guesses` are experts that the next block is likely to choose. Other models may run in this
  // call, so the caller must hold none of the thread's scratch memory.
  virtual void request(const std::vector<int>& uses, const std::vector<int>& guesses) const = 0;

  // Calls `use` with the experts whose `parts` are in memory, and again as more arrive, until each
  // has had its turn. After a failed read it returns false, and Python reports the cause.
  virtual bool deliver(const std::vector<int>& uses, const std::vector<int>& parts,
                       const Use& use) const = 0;
};

}  // namespace warmlm
