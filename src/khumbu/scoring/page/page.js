// The sections of the report in display order, and the entry point.

const NAVIGATION_LABELS = {
  results: "Results",
  training: "Training",
  audit: "WER breakdown",
  confusions: "Frequent errors",
  utterances: "Utterances",
  data: "Data validation",
  run: "Provenance",
};
// A longer breakdown is truncated to this many groups with the highest and with the lowest error rates.
const MAX_WORST_GROUPS = 150;
const MAX_BEST_GROUPS = 50;

const splitsByName = new Map(report.sets);
const isSelectedMethod = (row) => row.method === report.chosen;

// Return the result row of the decoding method that was selected on dev.
function getSelectedResult(splitName) {
  return report.results.find((row) => row.set === splitName && isSelectedMethod(row));
}

function formatConfidenceInterval(row) {
  return row.wer_low == null ? "" : `${formatDecimal(row.wer_low)} to ${formatDecimal(row.wer_high)}`;
}

function createSection(id, title, description, ...children) {
  const heading = createElement("h2", title);
  return createElement("section", { id }, heading, createElement("p.muted.small", description), children);
}

function renderSummaryCard(row) {
  const interval = formatConfidenceInterval(row);
  return createCard(
    null,
    createElement(".muted.small", `${row.set} ${report.rate}`),
    createElement(".metric", `${formatDecimal(row.wer)}%`),
    createElement(".muted.small", interval && `95% CI: ${interval}`),
    createElement(".muted.small", formatErrorSummary(row.errors, row.words)),
  );
}

function renderAudioNotice() {
  const clipCount = report.sets.reduce((total, [, split]) => total + split.clips.length, 0);
  if (!clipCount) return createElement(".small", "This file contains transcripts, and no audio.");
  return createElement(
    ".small",
    createElement("b", "This file contains audio"),
    ` of ${formatQuantity(clipCount, "utterances")}, and all transcripts.`,
    " To write it without audio, remove score.report_audio from the config.",
  );
}

function renderHeader() {
  const subtitle = `${report.chosen}, ${report.choice}. Text normalizer: ${report.normalize}.`;
  return createElement(
    "header",
    createElement(".muted.small", "khumbu report"),
    createElement("h1", report.name),
    createElement(".muted", subtitle, report.synthetic && " The speech is synthetic."),
    createElement(".tiles", [...splitsByName.keys()].map(getSelectedResult).map(renderSummaryCard)),
    renderAudioNotice(),
  );
}

function renderResultsSection(splitName) {
  const rows = report.results.filter((row) => row.set === splitName);
  const axisMax = computeAxisMax(rows);
  const formatMethod = (row) => row.method + (isSelectedMethod(row) ? "\u00a0★" : "");
  const columns = [
    { heading: "Method", classes: ".method", renderCell: formatMethod },
    { heading: `${report.rate} %`, renderCell: (row) => formatDecimal(row.wer) },
    { heading: "", classes: ".wide.optional", renderCell: (row) => renderIntervalPlot(row, axisMax) },
    { heading: "95% CI", renderCell: formatConfidenceInterval },
    { heading: "SER %", classes: ".optional", renderCell: (row) => formatDecimal(row.ser, 1) },
    { heading: "Sub", classes: ".optional", renderCell: (row) => formatInteger(row.sub) },
    { heading: "Del", classes: ".optional", renderCell: (row) => formatInteger(row.del) },
    { heading: "Ins", classes: ".optional", renderCell: (row) => formatInteger(row.ins) },
  ];
  if (rows.some((row) => "oracle_wer" in row)) {
    columns.push({ heading: "Oracle %", classes: ".optional", renderCell: (row) => formatDecimal(row.oracle_wer) });
  }
  if (rows.some((row) => "delay_ms" in row)) {
    columns.push({ heading: "Latency ms", renderCell: (row) => formatDecimal(row.delay_ms, 0) });
  }
  const table = createTable(columns, rows, (row) => (isSelectedMethod(row) ? "selected" : ""));
  const description = [
    "The weights and the default method (★) were selected on dev. SER is the sentence error rate.",
    rows[0].resampled && ` Confidence intervals (CI) are computed by resampling ${rows[0].resampled}.`,
    " Methods whose intervals overlap may still differ significantly; khumbu compare runs a paired test.",
  ];
  const card = createCard(null, createElement(".scroll", table));
  return createSection("results", `Results on ${splitName}`, description, card);
}

function renderTrainingSection() {
  const makeEpochSeries = (name, metricKey) => ({
    name,
    points: report.epochs.map((metrics, epochIndex) => [epochIndex + 1, metrics[metricKey]]),
  });
  const lossSeries = [makeEpochSeries("dev", "loss"), makeEpochSeries("train, augmented", "train_loss")];
  const errorRateSeries = Object.keys(report.epochs[0] ?? {})
    .filter((metricKey) => metricKey.endsWith("_wer"))
    .map((metricKey) => makeEpochSeries(metricKey.replace(/_wer$/, ""), metricKey));
  const sweepSeries = Object.entries(report.sweeps).map(([name, sweep]) => ({ name, ...sweep }));
  const charts = [
    renderLineChart("Loss per token", "epoch", lossSeries),
    renderLineChart(`Greedy ${report.rate} on dev, %`, "epoch", errorRateSeries),
    renderLineChart(`${report.rate} on dev by LM weight, %`, "weight", sweepSeries),
  ];
  const description = charts.some(Boolean) ? "A dot marks a tuned weight." : "Nothing was trained or tuned.";
  return createSection("training", "Training and tuning", description, createElement(".grid.equal-height", charts));
}

// Return the table of error rates for the values of one metadata `column`. Clicking a speaker calls `setFilter`.
function renderBreakdownCard(column, rows, overallErrorRate, setFilter) {
  const formatGroupLabel = (row) => row.group + (row.small ? "\u00a0?" : "");
  const renderSpeakerButton = (row) => {
    const filterBySpeaker = () => setFilter(row.group, (utterance) => utterance.speaker === row.group);
    return createElement("button.link", { onclick: filterBySpeaker }, formatGroupLabel(row));
  };
  const axisMax = computeAxisMax(rows);
  const columns = [
    { heading: "", classes: ".wrap", renderCell: column === "speaker" ? renderSpeakerButton : formatGroupLabel },
    { heading: `${report.rate} %`, renderCell: (row) => formatDecimal(row.wer, 1) },
    { heading: "", classes: ".wide", renderCell: (row) => renderIntervalPlot(row, axisMax, overallErrorRate) },
    { heading: "Errors", renderCell: (row) => `${formatInteger(row.errors)} / ${formatInteger(row.words)}` },
  ];
  let title = `By ${column}`;
  let visibleRows = rows;
  if (rows.length > MAX_WORST_GROUPS + MAX_BEST_GROUPS) {
    title += `: the worst ${MAX_WORST_GROUPS} and best ${MAX_BEST_GROUPS} of ${formatInteger(rows.length)}`;
    visibleRows = [...rows.slice(0, MAX_WORST_GROUPS), ...rows.slice(-MAX_BEST_GROUPS)];
  }
  const table = createTable(columns, visibleRows, (row) => (row.small ? "small-sample" : ""));
  return createCard(title, createElement(".scroll.height-limited", table));
}

function renderBreakdownSection(splitName, setFilter) {
  const breakdowns = splitsByName.get(splitName).audit;
  const overallErrorRate = getSelectedResult(splitName).wer;
  const cards = breakdowns.map(([column, rows]) => renderBreakdownCard(column, rows, overallErrorRate, setFilter));
  let description = "The corpus has no speakers or other metadata columns that partition this set.";
  if (breakdowns.length) {
    description =
      "Bars are 95% confidence intervals, and the dashed line is the error rate of the entire set. " +
      "A group with ? and a hollow dot is too small for a reliable estimate.";
  }
  return createSection("audit", "WER breakdown", description, createElement(".grid", cards));
}

function containsErrorPair(utterance, [reference, hypothesis]) {
  return utterance.alignment.some((span) => Array.isArray(span) && span[0] === reference && span[1] === hypothesis);
}

// Each of `confusions` is [reference, hypothesis, occurrenceCount]. Clicking one calls `setFilter`.
function renderConfusionCard(title, confusions, setFilter) {
  if (!confusions.length) return createCard(title, createElement(".muted", "None"));
  const tableRows = confusions.map(([reference, hypothesis, occurrenceCount]) => {
    const pair = [reference, hypothesis];
    const filterByPair = () => setFilter(renderErrorPair(pair), (utterance) => containsErrorPair(utterance, pair));
    const button = createElement("button.link", { onclick: filterByPair }, renderErrorPair(pair));
    return createElement("tr", createElement("td.wrap", button), createElement("td", formatInteger(occurrenceCount)));
  });
  return createCard(title, createElement("table", tableRows));
}

function renderConfusionsSection(splitName, setFilter) {
  const { confusions } = splitsByName.get(splitName);
  const grid = createElement(
    ".grid.equal-height",
    renderConfusionCard("Substitutions", confusions.sub, setFilter),
    renderConfusionCard("Deletions", confusions.del, setFilter),
    renderConfusionCard("Insertions", confusions.ins, setFilter),
  );
  return createSection("confusions", "Most frequent errors", "Select an error to filter the utterances.", grid);
}

function renderUtterancesSection(listElement) {
  const legend = [
    renderErrorPair(["reference", "hypothesis"]),
    " is a substitution, ",
    renderErrorPair(["reference", ""]),
    " a deletion and ",
    renderErrorPair(["", "hypothesis"]),
    " an insertion.",
  ];
  return createSection("utterances", "Utterances", legend, listElement);
}

// Each of `splitEntries` is [splitName, statistics].
function renderSplitStatisticsCard(splitEntries) {
  const rows = splitEntries.map(([splitName, statistics]) => ({ ...statistics, splitName }));
  const formatDurations = ({ seconds }) => `${seconds.shortest} to ${seconds.longest}, median ${seconds.median}`;
  const columns = [
    { heading: "Set", classes: ".left", renderCell: (row) => row.splitName },
    { heading: "Utterances", renderCell: (row) => formatInteger(row.utterances) },
    { heading: "Hours", renderCell: (row) => formatDecimal(row.hours) },
    { heading: "Speakers", renderCell: (row) => formatInteger(row.speakers) },
    { heading: "Duration (s)", classes: ".optional", renderCell: formatDurations },
  ];
  return createCard(null, createElement(".scroll", createTable(columns, rows)));
}

function renderFindingsCard(findings) {
  const columns = [
    { heading: "Set", classes: ".left.optional", renderCell: (finding) => finding.set },
    { heading: "Utterance", classes: ".wrap", renderCell: (finding) => finding.id },
    { heading: "", classes: ".left", renderCell: (finding) => (finding.left_out ? "excluded" : "included") },
    { heading: "Finding", classes: ".wrap", renderCell: (finding) => `${finding.kind}: ${finding.reason}` },
  ];
  return createCard(null, createElement(".scroll.height-limited", createTable(columns, findings)));
}

function renderValidationSection() {
  const { sets: splitEntries, findings, count: totalFindingCount } = report.data;
  let description = "This work directory has no data validation report.";
  if (totalFindingCount > findings.length) {
    description = `${formatQuantity(totalFindingCount, "findings")}, of which the first ${findings.length} are shown.`;
  } else if (totalFindingCount) {
    description = `${formatQuantity(totalFindingCount, "findings")}.`;
  } else if (splitEntries.length) {
    description = "Data validation found no problems.";
  }
  return createSection(
    "data",
    "Data validation",
    description,
    splitEntries.length > 0 && renderSplitStatisticsCard(splitEntries),
    totalFindingCount > 0 && renderFindingsCard(findings),
  );
}

function renderProvenanceSection() {
  const entries = Object.entries(report.provenance).map(([name, value]) => [
    createElement("dt", name),
    createElement("dd", value),
  ]);
  const settings = createElement(
    "details",
    createElement("summary", "Settings that differ from the defaults"),
    createElement("pre", report.settings),
  );
  const card = createCard(null, createElement("pre", report.command), createElement("dl", entries), settings);
  return createSection("run", "Provenance", "", card);
}

// Replace the children of `container` with all sections for the split `splitName`.
function renderSplit(container, splitName) {
  const utteranceList = createUtteranceList(splitsByName.get(splitName));
  container.replaceChildren(
    renderResultsSection(splitName),
    renderTrainingSection(),
    renderBreakdownSection(splitName, utteranceList.setFilter),
    renderConfusionsSection(splitName, utteranceList.setFilter),
    renderUtterancesSection(utteranceList.element),
    renderValidationSection(),
    renderProvenanceSection(),
  );
}

function renderPage() {
  const mainElement = createElement("main");
  const renderSelectedSplit = () => renderSplit(mainElement, splitSelect.value);
  const splitOptions = [...splitsByName.keys()].map((splitName) => createElement("option", splitName));
  const splitSelect = createElement("select", { "aria-label": "Set", onchange: renderSelectedSplit }, splitOptions);
  splitSelect.selectedIndex = Math.min(1, splitsByName.size - 1); // Index 0 is dev, and index 1 is the first test set.
  const links = Object.entries(NAVIGATION_LABELS).map(([id, label]) => createElement("a", { href: `#${id}` }, label));
  const navigation = createElement("nav", createElement("div", splitSelect, links));
  document.title = `${report.name} · khumbu report`;
  document.body.append(renderHeader(), navigation, mainElement);
  renderSelectedSplit();
}

renderPage();
