#include "server/model/spec/mtp_spec.h"

namespace bitsift::model {

ModelSpec MtpHeadOf(const ModelSpec& model) {
  const MtpSpec& mtp = *model.mtp;
  ModelSpec head = model;
  head.mtp.reset();
  head.embedding.join = mtp.join;
  head.layers = {mtp.layer};
  head.head.tied = false;
  head.head.names = mtp.head;

  CheckpointNames& names = head.checkpoint;
  names.other_parts.clear();
  names.unused.clear();
  names.body = mtp.prefix;
  if (mtp.prefix.empty()) {
    names.body = model.checkpoint.LayerPrefix(model.layer_count());
    names.layers = {};
  }
  return head;
}

}  // namespace bitsift::model
