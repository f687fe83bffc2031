// The searchable list of aligned utterances, and the audio player.

const PAGE_SIZE = 25;
const UNIT_SEPARATOR = report.units === "words" ? " " : "";
// RGB control points, which are interpolated linearly.
const COLORMAP = [[12, 10, 35], [70, 22, 110], [175, 52, 100], [245, 130, 50], [252, 245, 180]];

const computeErrorRate = (utterance) => utterance.errorCount / Math.max(1, utterance.wordCount);
const compareStrings = (a, b) => (a > b) - (a < b);
const SORT_COMPARATORS = {
  "most errors": (a, b) => b.errorCount - a.errorCount,
  "highest error rate": (a, b) => computeErrorRate(b) - computeErrorRate(a),
  "fewest errors": (a, b) => a.errorCount - b.errorCount,
  longest: (a, b) => b.duration - a.duration,
  speaker: (a, b) => compareStrings(a.speaker, b.speaker),
  id: (a, b) => compareStrings(a.id, b.id),
};

// Convert a row of the report data to an object. `duration` is in seconds. Each element of `alignment` is either a
// string of correct units, or a [reference, hypothesis] pair for one error.
function parseUtterance([id, speaker, duration, errorCount, wordCount, alignment]) {
  return { id, speaker, duration, errorCount, wordCount, alignment };
}

function formatErrorSummary(errorCount, wordCount) {
  return `${formatQuantity(errorCount, "errors")} in ${formatQuantity(wordCount, report.units)}`;
}

// Render a substitution, a deletion (`hypothesis` is empty) or an insertion (`reference` is empty).
function renderErrorPair([reference, hypothesis]) {
  return createElement(
    "span",
    reference && createElement("del", { title: "reference" }, reference),
    reference && hypothesis && "→",
    hypothesis && createElement("ins", { title: "hypothesis" }, hypothesis),
  );
}

// Return a canvas that shows an image with `COLORMAP`. `bytes` is base64, with one byte per pixel in row-major order.
function renderHeatmap({ width, bytes }, classes, label) {
  const pixels = atob(bytes);
  const height = pixels.length / width;
  const canvas = createElement(`canvas${classes}`, { width, height, role: "img", "aria-label": label });
  const image = new ImageData(canvas.width, canvas.height);
  for (let pixelIndex = 0; pixelIndex < pixels.length; pixelIndex++) {
    const colormapPosition = (pixels.charCodeAt(pixelIndex) / 256) * (COLORMAP.length - 1);
    const [lowerColor, upperColor] = COLORMAP.slice(Math.floor(colormapPosition));
    const fraction = colormapPosition % 1;
    const color = lowerColor.map((value, channel) => value + (upperColor[channel] - value) * fraction);
    image.data.set([...color, 255], 4 * pixelIndex);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function startPlayback(audio) {
  // The promise is rejected if playback is paused before it starts, which is not an error.
  audio.play().catch(() => {});
}

// Return an audio player with the spectrogram, word timestamps and optional attention weights of `clip`.
function renderPlayer(clip) {
  const toCssOffset = (seconds) => `${(100 * seconds) / clip.seconds}%`;
  const cursor = createElement(".cursor");
  const audioUrl = `data:audio/mpeg;base64,${clip.audio}`;
  const audio = createElement("audio", { controls: "", src: audioUrl, onplay: handlePlay });

  function updateCursor() {
    cursor.style.left = toCssOffset(Math.min(audio.currentTime, clip.seconds * 0.997));
    if (!audio.paused) requestAnimationFrame(updateCursor);
  }

  function handlePlay() {
    for (const otherAudio of document.querySelectorAll("audio")) {
      if (otherAudio !== audio) otherAudio.pause();
    }
    updateCursor();
  }

  function seekToPointer({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    audio.currentTime = (clip.seconds * (clientX - left)) / width;
    startPlayback(audio);
  }

  const wordLabels = clip.words.map(([word, startSeconds, duration]) => {
    const title = `${formatDecimal(startSeconds)} to ${formatDecimal(startSeconds + duration)} s`;
    return createElement("span", { style: `left:${toCssOffset(startSeconds)}`, title }, word);
  });
  const attentionPlot = clip.attention && renderHeatmap(clip.attention, ".attention", "attention");
  const timeline = createElement(
    ".clip",
    { style: `--word-count:${wordLabels.length}`, onclick: seekToPointer },
    renderHeatmap(clip.spectrogram, "", "spectrogram"),
    createElement(".words", wordLabels),
    attentionPlot,
    cursor,
  );
  const caption = "The lower plot shows the decoder's cross-attention weights, with one row per token.";
  return createElement(
    "div",
    createElement(".scroll", timeline),
    attentionPlot && createElement(".muted.small", caption),
    audio,
  );
}

// Return the list item of `utterance`. If `clip` is defined, it has a button that creates the audio player.
function renderUtterance(utterance, clip) {
  function openPlayer({ currentTarget }) {
    currentTarget.remove();
    const player = article.appendChild(renderPlayer(clip));
    startPlayback(player.querySelector("audio"));
  }

  const metadata = createElement(
    ".metadata",
    createElement("b", utterance.id),
    utterance.speaker && createElement("span", utterance.speaker),
    createElement("span", `${formatDecimal(utterance.duration, 1)} s`),
    createElement("span", formatErrorSummary(utterance.errorCount, utterance.wordCount)),
    clip && createElement("button", { onclick: openPlayer }, "▶ Play"),
  );
  const spans = utterance.alignment.map((span) => [Array.isArray(span) ? renderErrorPair(span) : span, UNIT_SEPARATOR]);
  const article = createElement("article", metadata, createElement(".alignment", { dir: "auto" }, spans));
  return article;
}

// Return the reference text of `utterance` if `sideIndex` is 0, and the hypothesis text if it is 1.
function getTranscript(utterance, sideIndex) {
  const spans = utterance.alignment.map((span) => (Array.isArray(span) ? span[sideIndex] : span));
  return spans.filter(Boolean).join(UNIT_SEPARATOR);
}

// Return the lowercase id, speaker, reference and hypothesis. The result is cached on `utterance`.
function getSearchText(utterance) {
  utterance.searchText ??= [utterance.id, utterance.speaker, getTranscript(utterance, 0), getTranscript(utterance, 1)]
    .join("\n")
    .toLowerCase();
  return utterance.searchText;
}

// Return { element, setFilter } for the utterances of one split. `setFilter(label, predicate)` restricts the list to
// the utterances that satisfy `predicate`, such as those with one error pair or speaker. `setFilter()` resets it.
function createUtteranceList(split) {
  const clipsById = new Map(split.clips);
  const utterances = split.utterances.map(parseUtterance);
  let matchingUtterances = [];
  let filterPredicate = null;

  const list = createElement("div");
  const matchCountLabel = createElement("span.muted.small");
  const filterChip = createElement("span");
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Search words, ids and speakers",
    "aria-label": "Search",
    oninput: refreshList,
  });
  const sortOptions = Object.keys(SORT_COMPARATORS).map((name) => createElement("option", name));
  const sortSelect = createElement("select", { "aria-label": "Sort by", onchange: refreshList }, sortOptions);
  const showMoreButton = createElement("button", { onclick: appendPage }, "Show more");

  function appendPage() {
    const startIndex = list.children.length;
    const page = matchingUtterances.slice(startIndex, startIndex + PAGE_SIZE);
    list.append(...page.map((utterance) => renderUtterance(utterance, clipsById.get(utterance.id))));
    showMoreButton.hidden = list.children.length === matchingUtterances.length;
  }

  function refreshList() {
    const query = searchInput.value.trim().toLowerCase();
    matchingUtterances = utterances
      .filter((utterance) => !filterPredicate || filterPredicate(utterance))
      .filter((utterance) => !query || getSearchText(utterance).includes(query))
      .sort(SORT_COMPARATORS[sortSelect.value]);
    matchCountLabel.textContent = `${formatInteger(matchingUtterances.length)} of ${formatInteger(utterances.length)}`;
    list.replaceChildren();
    appendPage();
  }

  function setFilter(label, predicate) {
    filterPredicate = predicate;
    searchInput.value = "";
    filterChip.replaceChildren();
    if (predicate) {
      filterChip.append(createElement("button", { onclick: () => setFilter(), title: "Show all" }, label, " ✕"));
    }
    refreshList();
    searchInput.closest("section").scrollIntoView();
  }

  refreshList();
  const controls = createElement(".controls", searchInput, filterChip, sortSelect, matchCountLabel);
  return { element: createCard(null, controls, list, showMoreButton), setFilter };
}
