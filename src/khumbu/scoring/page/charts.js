// Confidence interval plots and line charts.

const CHART_WIDTH = 340;
const CHART_HEIGHT = 200;
const CHART_MARGIN = { left: 36, right: 12, top: 8, bottom: 34 };
const SERIES_COLOR_COUNT = 5;
const DASH_PATTERNS = ["none", "6 3", "2 2", "8 2 2 2"];

// Plot `row.wer` as a dot on its confidence interval, on an axis from 0 to `axisMax` percent.
// The optional `baselineErrorRate` is drawn as a dashed line.
function renderIntervalPlot(row, axisMax, baselineErrorRate) {
  const toAxisPercent = (errorRate) => Math.min(100, (100 * errorRate) / axisMax);
  const lowPercent = toAxisPercent(row.wer_low ?? row.wer);
  const highPercent = toAxisPercent(row.wer_high ?? row.wer);
  return createElement(
    ".interval",
    { title: `${formatDecimal(row.wer_low)} to ${formatDecimal(row.wer_high)}` },
    baselineErrorRate != null && createElement(".baseline", { style: `left:${toAxisPercent(baselineErrorRate)}%` }),
    createElement(".bar", { style: `left:${lowPercent}%;width:${highPercent - lowPercent}%` }),
    createElement(".dot", { style: `left:${toAxisPercent(row.wer)}%` }),
  );
}

// Return an axis limit, in percent, that is 3% above the highest confidence interval of `rows`.
function computeAxisMax(rows) {
  const maxErrorRate = rows.reduce((maximum, row) => Math.max(maximum, row.wer_high ?? row.wer), 0.01);
  return maxErrorRate * 1.03;
}

// Return tick values that cover [minValue, maxValue]. Their step is 1, 2 or 5 times a power of ten,
// and at least `minStep`.
function computeTicks(minValue, maxValue, minStep = 0) {
  const approximateStep = Math.max((maxValue - minValue) / 4, minStep) || 1;
  const powerOfTen = 10 ** Math.floor(Math.log10(approximateStep));
  const step = [1, 2, 5, 10].find((factor) => factor * powerOfTen >= approximateStep) * powerOfTen;
  const firstMultiple = Math.floor(minValue / step);
  const stepCount = Math.max(1, Math.ceil(maxValue / step) - firstMultiple);
  return Array.from({ length: stepCount + 1 }, (_, index) => Number(((firstMultiple + index) * step).toPrecision(6)));
}

// Return { xTicks, yTicks } for `seriesList`. If `isEpochAxis`, both axes start at 0 and the x ticks are integers.
function computeChartTicks(seriesList, isEpochAxis) {
  const points = seriesList.flatMap((series) => series.points);
  const xValues = points.map(([x]) => x);
  const yValues = points.map(([, y]) => y);
  if (!isEpochAxis) {
    return {
      xTicks: computeTicks(Math.min(...xValues), Math.max(...xValues)),
      yTicks: computeTicks(Math.min(...yValues), Math.max(...yValues)),
    };
  }
  // The y range ignores the first twelfth of the epochs, whose large values would compress the rest of the curve.
  const laterPoints = seriesList.flatMap((series) => series.points.slice(Math.floor(series.points.length / 12)));
  return {
    xTicks: computeTicks(0, Math.max(...xValues), 1),
    yTicks: computeTicks(0, Math.max(...laterPoints.map(([, y]) => y))),
  };
}

// Return the SVG stroke attributes of a series. Series differ in dash pattern as well as in color.
function getLineStyle(seriesIndex) {
  return {
    stroke: `var(--series-${seriesIndex % SERIES_COLOR_COUNT})`,
    "stroke-width": 2,
    "stroke-dasharray": DASH_PATTERNS[seriesIndex % DASH_PATTERNS.length],
    fill: "none",
  };
}

function renderLegend(seriesList) {
  const entries = seriesList.map((series, seriesIndex) => {
    const line = createSvgElement("line", { ...getLineStyle(seriesIndex), x1: 0, x2: 24, y1: 4, y2: 4 });
    return createElement("span", createSvgElement("svg", { viewBox: "0 0 24 8" }, line), series.name);
  });
  return createElement(".legend", entries);
}

// Return a card with a line chart, or null if there are no points. Each series is { name, points, chosen }, where
// `points` are [x, y] pairs, and the optional `chosen` is the x value to mark with a dot.
function renderLineChart(title, xLabel, allSeries) {
  const seriesList = allSeries
    .map((series) => ({ ...series, points: series.points.filter(([, y]) => y != null) }))
    .filter((series) => series.points.length);
  if (!seriesList.length) return null;

  const { xTicks, yTicks } = computeChartTicks(seriesList, xLabel === "epoch");
  const plotLeft = CHART_MARGIN.left;
  const plotRight = CHART_WIDTH - CHART_MARGIN.right;
  const plotBottom = CHART_HEIGHT - CHART_MARGIN.bottom;
  const toAxisFraction = (value, ticks) => (value - ticks[0]) / (ticks.at(-1) - ticks[0]);
  const scaleX = (x) => plotLeft + toAxisFraction(x, xTicks) * (plotRight - plotLeft);
  const scaleY = (y) => plotBottom - toAxisFraction(y, yTicks) * (plotBottom - CHART_MARGIN.top);
  const createLabel = (text, x, y, anchor) => createSvgElement("text", { x, y, "text-anchor": anchor }, String(text));

  const yAxis = yTicks.map((tick) => [
    createSvgElement("line", { class: "gridline", x1: plotLeft, x2: plotRight, y1: scaleY(tick), y2: scaleY(tick) }),
    createLabel(tick, plotLeft - 6, scaleY(tick) + 4, "end"),
  ]);
  const xAxis = xTicks.map((tick) => createLabel(tick, scaleX(tick), plotBottom + 15, "middle"));
  const xAxisLabel = createLabel(xLabel, (CHART_WIDTH + plotLeft) / 2, CHART_HEIGHT - 3, "middle");
  const curves = seriesList.map((series, seriesIndex) => {
    const lineStyle = getLineStyle(seriesIndex);
    const coordinates = series.points.map(([x, y]) => `${scaleX(x)},${scaleY(y)}`).join(" ");
    const markers = series.points
      .filter(([x]) => x === series.chosen || series.points.length === 1)
      .map(([x, y]) => createSvgElement("circle", { cx: scaleX(x), cy: scaleY(y), r: 4, fill: lineStyle.stroke }));
    return [createSvgElement("polyline", { ...lineStyle, points: coordinates }), markers];
  });
  const attributes = { viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, role: "img", "aria-label": title };
  const chart = createSvgElement("svg", attributes, yAxis, xAxis, xAxisLabel, curves);
  return createCard(title, chart, renderLegend(seriesList));
}
