#include "sluice/text/chat/turns.h"

#include <algorithm>
#include <span>

#include "absl/strings/ascii.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

using Piece = Rendering::Piece;

constexpr size_t kNowhere = std::string_view::npos;

bool IsAssistant(const Chat& chat, int message) {
  return message >= 0 && chat.messages[message]["role"] == "assistant";
}

// Returns the common prefix of two texts, without the start of a marker or word in which they differ.
std::string_view CommonStart(std::string_view a, std::string_view b) {
  const size_t common = std::ranges::mismatch(a, b).in1 - a.begin();
  if (common == std::min(a.size(), b.size())) return a.substr(0, common);
  return a.substr(0, a.substr(0, common).find_last_of(" \t\n>]}") + 1);
}

// Returns the template's text between a message's piece and the next piece. The piece is the message's `count`th, or
// its last if it has fewer.
std::string_view GapAfter(const Rendering& rendering, int message, size_t count = kNowhere) {
  const std::vector<Piece>& pieces = rendering.pieces();
  size_t last = kNowhere;
  for (size_t i = 0; i < pieces.size() && count > 0; ++i) {
    if (pieces[i].message != message) continue;
    last = i;
    --count;
  }
  if (last == kNowhere) return "";
  const size_t begin = pieces[last].end;
  return rendering.text().substr(begin, last + 1 == pieces.size() ? kNowhere : pieces[last + 1].begin - begin);
}

std::string HeaderOf(std::string_view before_turn, std::string_view after_question, std::string_view after_prompt) {
  const std::string_view question_end = CommonStart(before_turn, after_question);
  std::string_view cue = CommonStart(before_turn, after_prompt);
  if (cue.size() <= question_end.size()) cue = before_turn;
  std::string_view header = absl::StripLeadingAsciiWhitespace(cue.substr(question_end.size()));
  // What a generation prompt adds after the header's line, such as <think>, is the model's to write in training.
  header = header.empty() ? absl::StripLeadingAsciiWhitespace(question_end)
                          : header.substr(0, header.find_first_not_of('\n', header.find('\n')));
  // A space belongs to the token after it.
  return std::string(header.substr(0, header.find_last_not_of(' ') + 1));
}

std::vector<Turn> TaggedTurns(const Chat& chat, const Rendering& rendering) {
  std::vector<Turn> turns;
  auto piece = rendering.pieces().begin();
  // The latest message that the text has reached.
  int reached = -1;
  for (const Piece& block : rendering.generated()) {
    std::optional<Turn> turn;
    for (; piece != rendering.pieces().end() && piece->end <= block.end; ++piece) {
      reached = std::max(reached, piece->message);
      if (piece->begin < block.begin || !IsAssistant(chat, piece->message) || (turn && turn->message == piece->message))
        continue;
      if (turn) turns.push_back({turn->begin, piece->begin, turn->message});
      turn = {turn ? piece->begin : block.begin, block.end, piece->message};
    }
    // A block with nothing from a message ends the turn before it, or is the turn of an empty message.
    const bool is_next = !turn && !IsAssistant(chat, reached) && reached + 1 < std::ssize(chat.messages);
    turns.push_back(turn.value_or(Turn{block.begin, block.end, std::max(0, reached + (is_next ? 1 : 0))}));
  }
  return turns;
}

class TurnFinder {
 public:
  TurnFinder(const Renderer& renderer, const TurnMarkers& markers, const Chat& chat, const Rendering& rendering)
      : renderer_(renderer), markers_(markers), chat_(chat), text_(rendering.text()), pieces_(rendering.pieces()) {}

  absl::StatusOr<std::vector<Turn>> Find() {
    // For each message, its pieces in all, and those that the search has passed.
    std::vector<size_t> written(chat_.messages.size());
    std::vector<size_t> passed(chat_.messages.size());
    for (const Piece& piece : pieces_) {
      if (piece.message >= 0) ++written[piece.message];
    }
    for (size_t first = 0, next = 0; first < pieces_.size(); first = next) {
      const int message = pieces_[first].message;
      while (next < pieces_.size() && pieces_[next].message == message) ++next;
      const size_t last = pieces_[next - 1].end;
      const size_t limit = next < pieces_.size() ? pieces_[next].begin : text_.size();
      if (IsAssistant(chat_, message)) {
        // Some templates write a tool's result between the calls and the content of one message.
        const bool continues = passed[message] > 0;
        passed[message] += next - first;
        size_t begin = pieces_[first].begin;
        if (!continues) {
          SLUICE_ASSIGN_OR_RETURN(begin, BeginOf(message, begin));
        }
        if (!continues || begin < last) {
          const size_t count = passed[message] < written[message] ? passed[message] : kNowhere;
          SLUICE_ASSIGN_OR_RETURN(done_, EndOf(message, count, last, limit));
          turns_.push_back({begin, done_, message});
        }
      }
      done_ = std::max(done_, last);
      for (int empty = message + 1; message >= 0 && empty < std::ssize(written) && written[empty] == 0; ++empty)
        AddEmpty(empty, limit);
      gap_ = last;
    }
    return std::move(turns_);
  }

 private:
  absl::StatusOr<size_t> BeginOf(int message, size_t first) const {
    const size_t header = markers_.header.empty() ? kNowhere : text_.substr(gap_, first - gap_).rfind(markers_.header);
    if (header != kNowhere) return std::max(done_, gap_ + header + markers_.header.size());
    if (message == 0) return first;
    SLUICE_ASSIGN_OR_RETURN(const Rendering prompt, RenderUpTo(message, /*inclusive=*/false));
    return std::max(done_, gap_ + CommonStart(text_.substr(gap_, first - gap_), prompt.Tail()).size());
  }

  // `count` is the number of the piece that ends at `last`, if the message has more after it.
  absl::StatusOr<size_t> EndOf(int message, size_t count, size_t last, size_t limit) const {
    const std::string_view gap = text_.substr(last, limit - last);
    const size_t closer = markers_.closer.empty() ? kNowhere : gap.find(markers_.closer);
    if (closer != kNowhere) return last + closer + markers_.closer.size();
    SLUICE_ASSIGN_OR_RETURN(const Rendering ended, RenderUpTo(message, /*inclusive=*/true));
    const std::string_view ending = count == kNowhere || ended.pieces().empty()
                                        ? ended.Tail()
                                        : GapAfter(ended, ended.pieces().back().message, count);
    const std::string_view common = absl::StripTrailingAsciiWhitespace(CommonStart(gap, ending));
    // Some templates end a chat's last turn with one marker, and the earlier turns with another.
    const bool opens_next = !markers_.header.empty() && gap.starts_with(markers_.header);
    return last + (common.empty() && !ending.empty() && !opens_next ? LeadingMarker(gap) : common).size();
  }

  // Adds the turn of a message of which the template copied nothing, if it wrote one before `limit`.
  void AddEmpty(int message, size_t limit) {
    if (!IsAssistant(chat_, message) || markers_.header.empty() || markers_.closer.empty()) return;
    const std::string_view text = text_.substr(0, limit);
    const size_t header = text.find(markers_.header, done_);
    const size_t closer = header == kNowhere ? kNowhere : text.find(markers_.closer, header + markers_.header.size());
    if (closer == kNowhere) return;
    done_ = closer + markers_.closer.size();
    turns_.push_back({header + markers_.header.size(), done_, message});
  }

  // Renders the chat up to an assistant message. Only its opening and its latest exchange are kept, so that a long chat
  // takes linear time.
  absl::StatusOr<Rendering> RenderUpTo(int message, bool inclusive) const {
    Chat shortened{.tools = chat_.tools, .variables = chat_.variables};
    int opening = 0;
    for (; !IsAssistant(chat_, opening); ++opening) shortened.messages.push_back(chat_.messages[opening]);
    int from = std::max(opening, message - 1);
    while (!IsAssistant(chat_, from)) --from;
    for (int i = from; i < message + (inclusive ? 1 : 0); ++i) shortened.messages.push_back(chat_.messages[i]);
    absl::StatusOr<Rendering> rendering = Rendering::Of(renderer_, shortened, /*add_generation_prompt=*/!inclusive);
    if (rendering.ok()) return rendering;
    return BadInput("cannot tell where message ", message + 1, inclusive ? " ends" : " starts",
                    ", because the chat template refuses the chat up to there: ", rendering.status().message(),
                    "; mark the assistant's text with {% generation %} in a data.chat_template");
  }

  const Renderer& renderer_;
  const TurnMarkers& markers_;
  const Chat& chat_;
  const std::string_view text_;
  const std::span<const Piece> pieces_;
  std::vector<Turn> turns_;
  // Where the last piece ended, and where the last piece or turn did.
  size_t gap_ = 0;
  size_t done_ = 0;
};

std::optional<TurnMarkers> Probe(const Renderer& renderer, const Chat& like, bool in_parts) {
  Chat chat{.tools = like.tools, .variables = like.variables};
  for (const char* role : {"user", "assistant", "user", "assistant"}) {
    const OrderedJson parts = OrderedJson::array({{{"type", "text"}, {"text", "x"}}});
    chat.messages.push_back({{"role", role}, {"content", in_parts ? parts : OrderedJson("x")}});
  }
  const absl::StatusOr<Rendering> whole = Rendering::Of(renderer, chat, /*add_generation_prompt=*/false);
  if (!whole.ok() || std::ranges::count(whole->pieces(), 3, &Piece::message) == 0) return std::nullopt;
  const Chat question{OrderedJson::array({chat.messages[0]}), like.tools, like.variables};
  const absl::StatusOr<Rendering> asked = Rendering::Of(renderer, question, /*add_generation_prompt=*/false);
  const absl::StatusOr<Rendering> prompted = Rendering::Of(renderer, question, /*add_generation_prompt=*/true);
  if (!prompted.ok()) return std::nullopt;
  TurnMarkers markers{HeaderOf(GapAfter(*whole, 0), asked.ok() ? asked->Tail() : "", prompted->Tail())};
  std::string_view closer = absl::StripAsciiWhitespace(CommonStart(GapAfter(*whole, 1), whole->Tail()));
  // Some templates open another turn even if they are not asked to.
  const bool opens =
      !markers.header.empty() && whole->Tail().ends_with(markers.header) && !LeadingMarker(closer).empty();
  markers.closer = opens ? LeadingMarker(closer) : closer;
  std::string_view ending = markers.closer.empty() ? absl::StripAsciiWhitespace(whole->Tail()) : markers.closer;
  if (const size_t last = ending.find_last_of("<["); last != kNowhere) ending.remove_prefix(last);
  markers.stop = ending;
  return markers;
}

}  // namespace

std::optional<TurnMarkers> TurnMarkers::Of(const Renderer& renderer, const Chat& like) {
  const std::optional<TurnMarkers> markers = Probe(renderer, like, /*in_parts=*/false);
  return markers ? markers : Probe(renderer, like, /*in_parts=*/true);
}

absl::StatusOr<std::vector<Turn>> FindTurns(const Renderer& renderer, const TurnMarkers& markers, const Chat& chat,
                                            const Rendering& rendering) {
  if (renderer.compiled.marks_generation()) return TaggedTurns(chat, rendering);
  return TurnFinder(renderer, markers, chat, rendering).Find();
}

std::string_view LeadingMarker(std::string_view text) {
  if (!text.starts_with('<') && !text.starts_with('[')) return "";
  return text.substr(0, text.find(text[0] == '<' ? '>' : ']') + 1);
}

}  // namespace sluice
