const getElement = id => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const GROUP_COLORS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7B3294", "#555555"];

// Plotly reads tags in its labels, and placeholders in its hover templates.
const escapeText = text => String(text).replace(/[&<>%]/g, character => `&#${character.charCodeAt(0)};`);
const formatNumber = value => (Number.isFinite(value) ? String(Number(value.toPrecision(3))) : "–");
const formatGroup = group => escapeText(group || (data.groups.length > 1 ? "not stated" : "all"));
const getGroupColor = index => GROUP_COLORS[index % GROUP_COLORS.length];
const getSelectedPair = () => data.pairs[getElement("pair")?.selectedIndex];
const decodeValues = text => new Float32Array(Uint8Array.from(atob(text), byte => byte.charCodeAt(0)).buffer);
const createAxis = (title, options) => ({ title: { text: escapeText(title) }, automargin: true, zeroline: false, ...options });

function drawPlot(id, traces, layout) {
  const defaults = { height: 380, margin: { t: 30, r: 20 }, hovermode: "closest", showlegend: false, font: { family: "system-ui, sans-serif" } };
  const config = { responsive: true, displaylogo: false, showSendToCloud: false, modeBarButtonsToRemove: ["select2d", "lasso2d"] };
  return Plotly.react(id, traces, { ...defaults, ...layout }, config);
}

function fillSelect(id, labels, onChange, initialLabel) {
  const select = getElement(id);
  for (const label of labels) select.add(new Option(label, label, false, label === initialLabel));
  select.onchange = onChange;
}

function drawEffects() {
  const tests = getSelectedPair().filter(test => test.effect_size_high !== null);
  const [head] = getSelectedPair();
  const getColumn = name => tests.map(test => test[name]);
  const positions = tests.map((_, index) => index);
  const trace = {
    x: getColumn("effect_size"),
    y: positions,
    customdata: getColumn("feature"),
    mode: "markers",
    marker: { size: 9, color: tests.map(test => (test.verdict === "different" ? "#0072B2" : "white")), line: { color: "#0072B2", width: 1.5 } },
    error_x: {
      array: tests.map(test => test.effect_size_high - test.effect_size),
      arrayminus: tests.map(test => test.effect_size - test.effect_size_low),
      color: "#0072B2",
      thickness: 1.2,
      width: 0,
    },
    hoverinfo: "text",
    hovertext: tests.map(test => `${escapeText(test.feature)}<br>difference ${formatNumber(test.difference)}, corrected p ${formatNumber(test.p_adjusted)}`),
  };
  return drawPlot("effects", [trace], {
    height: 110 + 17 * tests.length,
    xaxis: createAxis(`${head.first} − ${head.second}, in standard deviations`, { zeroline: true }),
    yaxis: createAxis("", { tickvals: positions, ticktext: getColumn("feature").map(escapeText), range: [tests.length, -1] }),
  });
}

function drawAgreement(feature) {
  const test = getSelectedPair()?.find(row => row.feature === feature);
  getElement("agreement").hidden = !Number.isFinite(test?.lower_limit);
  if (getElement("agreement").hidden) return;
  const getValues = group => new Map(data.patients
    .filter(row => row[data.by] === group && row[feature] !== null && (!test.within || row.preparation === test.within))
    .map(row => [row.patient, row[feature]]));
  const first = getValues(test.first);
  const second = getValues(test.second);
  const patients = [...first.keys()].filter(patient => second.has(patient));
  const trace = {
    x: patients.map(patient => (first.get(patient) + second.get(patient)) / 2),
    y: patients.map(patient => first.get(patient) - second.get(patient)),
    hovertext: patients.map(escapeText),
    mode: "markers",
    marker: { color: "#333" },
  };
  const createLine = (y, dash) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { dash, width: 1, color: "#555" } });
  drawPlot("agreement", [trace], {
    title: { text: `Bias and 95% limits of agreement; ICC ${formatNumber(test.icc)}`, font: { size: 13 } },
    xaxis: createAxis("Mean of the pair"),
    yaxis: createAxis(`${test.first} − ${test.second}`),
    shapes: [createLine(test.bias, "solid"), createLine(test.lower_limit, "dash"), createLine(test.upper_limit, "dash")],
  });
}

function drawPatients() {
  const feature = getElement("patient-feature").value;
  const within = getSelectedPair()?.[0].within;
  drawAgreement(feature);
  const traces = data.groups.map((group, index) => {
    const rows = data.patients.filter(row => row[data.by] === group && (!within || row.preparation === within));
    return {
      type: "box", x0: index, y: rows.map(row => row[feature]), hovertext: rows.map(row => escapeText(row.patient)),
      boxpoints: "all", pointpos: 0, jitter: 0.5, hoveron: "points", hoverinfo: "y+text", marker: { color: getGroupColor(index) },
    };
  });
  drawPlot("patients", traces, {
    xaxis: createAxis(within ? `${data.by}, within ${within}` : data.by, { tickvals: data.groups.map((_, index) => index), ticktext: data.groups.map(formatGroup) }),
    yaxis: createAxis(feature),
  }).then(Plotly.Plots.resize);
}

function drawHistogram() {
  const feature = getElement("nucleus-feature").value;
  const traces = (data.histograms[feature]?.series ?? []).map((y, index) => ({
    x: data.histograms[feature].centers, y, mode: "lines", name: formatGroup(data.groups[index]), line: { color: getGroupColor(index) },
  }));
  drawPlot("histogram", traces, { showlegend: true, xaxis: createAxis(feature), yaxis: createAxis("Nuclei per bin, %", { rangemode: "tozero" }) });
}

function drawMap() {
  const imageIndex = getElement("map-image").selectedIndex;
  const image = data.maps[imageIndex];
  const feature = getElement("map-color").value;
  const { id, x_um: x, y_um: y, ...columns } = Object.fromEntries(Object.entries(image.columns).map(([name, text]) => [name, decodeValues(text)]));
  const values = columns[feature];
  const names = data.categories[feature];
  const formatValue = (name, index) => (name in data.categories ? escapeText(data.categories[name][columns[name][index]] ?? "–") : formatNumber(columns[name][index]));
  const hoverColumns = [...new Set([feature, "area_um2", ...Object.keys(data.categories)])].filter(name => name in columns);

  function createTrace(name, isMember, marker) {
    const indices = Array.from(id.keys()).filter(index => isMember(values[index]));
    const select = array => indices.map(index => array[index]);
    return {
      // WebGL is needed only for many points, and not every browser has it.
      type: id.length > 5000 ? "scattergl" : "scatter", mode: "markers", name, x: select(x), y: select(y), hoverinfo: "text",
      hovertext: indices.map(index => [`nucleus ${id[index]}`, ...hoverColumns.map(column => `${column}: ${formatValue(column, index)}`)].join("<br>")),
      marker: { size: Math.min(Math.max(250 / Math.sqrt(id.length), 4), 14), color: select(values), line: { color: "white", width: id.length > 5000 ? 0 : 1 }, ...marker },
    };
  }

  const [cmin, cmax] = data.histograms[feature]?.range ?? [];
  const traces = names
    ? names.map((name, code) => createTrace(escapeText(name), value => value === code, { color: data.colors[code] }))
    : [createTrace("", Number.isFinite, { colorscale: "Viridis", cmin, cmax, showscale: true, colorbar: { title: { text: feature, side: "right" } } })];
  traces.push(createTrace("undefined", value => (names ? value < 0 : Number.isNaN(value)), { color: "#999" }));
  const [height, width] = image.size;
  const background = { source: image.thumbnail, xref: "x", yref: "y", x: 0, y: 0, sizex: width, sizey: height, sizing: "stretch", layer: "below", opacity: 0.7 };
  getElement("map-count").textContent = id.length < image.count
    ? `This map shows ${id.length.toLocaleString("en")} of ${image.count.toLocaleString("en")} nuclei, drawn at random.` : "";
  drawPlot("map", traces, {
    height: 760, showlegend: Boolean(names), legend: { itemsizing: "constant" }, uirevision: `image ${imageIndex}`, images: image.thumbnail ? [background] : [],
    xaxis: createAxis("x, µm", { range: [0, width], showgrid: false, constrain: "domain" }),
    yaxis: createAxis("y, µm", { range: [height, 0], showgrid: false, constrain: "domain", scaleanchor: "x" }),
  });
}

fillSelect("patient-feature", data.features, drawPatients, "median_area_um2");
fillSelect("nucleus-feature", Object.keys(data.histograms), drawHistogram, "area_um2");
fillSelect("map-image", data.maps.map(image => image.name), drawMap);
fillSelect("map-color", Object.keys({ ...data.categories, ...data.histograms }), drawMap, data.categories.cell_type ? "cell_type" : "area_um2");
if (data.pairs.length) {
  const labels = data.pairs.map(([test]) => `${test.first} − ${test.second}` + (test.within ? ` within ${test.within}` : ""));
  fillSelect("pair", labels, () => drawEffects().then(drawPatients));
  drawEffects().then(plot => plot.on("plotly_click", ({ points }) => {
    getElement("patient-feature").value = points[0].customdata;
    drawPatients();
    getElement("patient-section").scrollIntoView();
  }));
}
drawPatients();
drawHistogram();
drawMap();
