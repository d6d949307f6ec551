#include "flight.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

namespace guard {
namespace {

// The analyser drops all entries below the greatest of the ranks' first ids. Ranks make different
// numbers of calls, so an id must not simply count them. It jumps to a multiple of this at each
// collective of all ranks.
constexpr int64_t kIdsPerCollective = 1'000'000;

std::string LittleEndian(uint64_t value, int bytes) {
  std::string out;
  for (int i = 0; i < bytes; ++i) out += static_cast<char>(value >> 8 * i);
  return out;
}

// Pickle's opcodes. `Items` adds to the dictionary before it.
std::string Text(const std::string& text) { return "X" + LittleEndian(text.size(), 4) + text; }
std::string Integer(int64_t value) { return "\x8a\x08" + LittleEndian(value, 8); }
std::string Items(const std::string& items) { return "(" + items + "u"; }
std::string Dict(const std::string& items) { return "}" + Items(items); }
std::string List(const std::string& items) { return "](" + items + "e"; }

std::string Entry(const Call& call, int64_t id) {
  size_t colon = call.site.rfind(':');
  int64_t line = colon == std::string::npos ? 0 : std::atoll(&call.site[colon + 1]);
  std::string frame = Dict(Text("name") + Text(call.kind->text) + Text("filename") +
                           Text(call.site.substr(0, colon)) + Text("line") + Integer(line));
  std::chrono::nanoseconds time = call.time.time_since_epoch();
  return call.kind->pickled +
         Items(Text("record_id") + Integer(id) + Text("collective_seq_id") + Integer(call.number) +
               Text("p2p_seq_id") + Integer(call.kind->is_message ? call.number : 0) +
               Text("time_created_ns") + Integer(time.count()) + Text("frames") + List(frame));
}

}  // namespace

std::string FlightRecord(const std::deque<Call>& calls, size_t limit, bool complete,
                         const Stream* world) {
  auto of_all = [&](const Call& call) { return call.number && call.kind->stream.get() == world; };
  auto call = calls.end() - std::min(limit, calls.size());
  if (auto first = std::find_if(call, calls.end(), of_all); !complete && first != calls.end()) {
    call = first;  // The ids of the calls before it are not known.
  }
  std::string config, entries;
  std::set<const Stream*> streams;
  for (int64_t id = 0; call != calls.end(); ++call) {
    if (!call->number) continue;
    if (of_all(*call)) id = call->number * kIdsPerCollective;
    entries += Entry(*call, id++);
    const Stream& stream = *call->kind->stream;
    if (streams.insert(&stream).second) config += Text(stream.id) + stream.pickled;
  }
  return "\x80\x02" +
         Dict(Text("version") + Text("2.10") + Text("pg_config") + Dict(config) + Text("entries") +
              List(entries)) +
         ".";
}

bool WritePrivately(const std::string& path, const std::string& bytes) {
  const std::string folder = path.substr(0, path.rfind('/'));
  mkdir(folder.c_str(), 0700);
  std::string partial = folder + "/.XXXXXX.partial";  // The analyser passes over such a name.
  int fd = mkostemps(partial.data(), sizeof(".partial") - 1, O_CLOEXEC);
  if (fd < 0) return false;
  bool done = write(fd, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  done = close(fd) == 0 && done && std::rename(partial.c_str(), path.c_str()) == 0;
  if (!done) unlink(partial.c_str());
  return done;
}

}  // namespace guard
