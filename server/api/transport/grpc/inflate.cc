#include "server/api/transport/grpc/inflate.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "base/refusal.h"
#include "base/status.h"

namespace bitsift::api {
namespace {

// Gives the inflated bytes to `take` a piece at a time, with their offset. Returns how many they
// are.
absl::StatusOr<size_t> InflatePieces(
    const std::vector<grpc::Slice>& slices, size_t max_bytes,
    absl::FunctionRef<void(std::span<const uint8_t>, size_t)> take) {
  constexpr int kGzipOrZlib = 32 + MAX_WBITS;  // gRPC calls the second "deflate"
  z_stream stream = {};
  if (inflateInit2(&stream, kGzipOrZlib) != Z_OK) return absl::InternalError("zlib did not start");
  const absl::Cleanup end = [&stream] { inflateEnd(&stream); };
  std::array<uint8_t, 16 << 10> piece;
  auto next = slices.begin();
  int result = Z_OK;
  while (result == Z_OK) {
    for (; stream.avail_in == 0 && next != slices.end(); ++next) {
      stream.next_in = next->begin();
      stream.avail_in = next->size();
    }
    stream.next_out = piece.data();
    stream.avail_out = piece.size();
    const size_t offset = stream.total_out;
    result = inflate(&stream, Z_NO_FLUSH);
    if (stream.total_out > max_bytes) {
      const std::string message =
          absl::StrFormat("inflated, the request is over the limit of %d KiB", max_bytes >> 10);
      return WithReason(absl::ResourceExhaustedError(message), reason::kRequestTooLarge);
    }
    take({piece.data(), stream.total_out - offset}, offset);
  }
  if (result == Z_STREAM_END && stream.avail_in == 0 && next == slices.end())
    return stream.total_out;
  return WithReason(Invalid("the request's compressed bytes are damaged"),
                    reason::kMalformedRequest);
}

}  // namespace

bool IsCompressed(const grpc::ByteBuffer& message) {
  // The C++ class has no accessor, but gRPC asserts that it is no more than this pointer.
  const grpc_byte_buffer* buffer = *reinterpret_cast<const grpc_byte_buffer* const*>(&message);
  return buffer != nullptr && buffer->data.raw.compression != GRPC_COMPRESS_NONE;
}

absl::Status Inflate(grpc::ByteBuffer& message, size_t max_bytes) {
  if (!IsCompressed(message)) return absl::OkStatus();
  std::vector<grpc::Slice> slices;
  if (!message.Dump(&slices).ok()) return absl::InternalError("the request cannot be read");
  ASSIGN_OR_RETURN(const size_t bytes, InflatePieces(slices, max_bytes, [](auto, auto) {}));
  const grpc::Slice whole(bytes);
  const auto fill = [first = const_cast<uint8_t*>(whole.begin())](std::span<const uint8_t> piece,
                                                                  size_t offset) {
    std::memcpy(first + offset, piece.data(), piece.size());
  };
  RETURN_IF_ERROR(InflatePieces(slices, bytes, fill).status());
  message = grpc::ByteBuffer(&whole, 1);
  return absl::OkStatus();
}

}  // namespace bitsift::api
