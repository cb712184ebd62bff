#include "clients/cpp/utf8.h"

#include <utf8proc.h>

#include "base/status.h"

namespace bitsift {

absl::Status CheckUtf8(std::string_view what, std::string_view text) {
  const utf8proc_ssize_t characters =
      utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                         /*buffer=*/nullptr, /*bufsize=*/0, utf8proc_option_t{});
  return characters >= 0 ? absl::OkStatus() : Invalid("%s is not valid UTF-8", what);
}

}  // namespace bitsift
