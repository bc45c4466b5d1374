const tip = document.getElementById("tip");
const REACH = 24;  // pixels from a dot within which it is pointed at

function draw() {
  const colour = name => getComputedStyle(document.body).getPropertyValue(name);
  const isTouch = matchMedia("(pointer: coarse)").matches;
  for (const [id, {data, layout}] of Object.entries(figures)) {
    layout.font.color = colour("--text");
    layout.dragmode = isTouch ? false : "zoom";  // A swipe scrolls the page.
    for (const axis of [layout.xaxis, layout.yaxis]) {
      Object.assign(axis, {gridcolor: colour("--rule"), zeroline: false, fixedrange: isTouch});
    }
    const buttons = {displaylogo: false, showSendToCloud: false, displayModeBar: isTouch ? false : "hover"};
    Plotly.newPlot(id, data, layout, {responsive: true, ...buttons});
  }
}

// Plotly's own hover prefers a small dot to a large one on top of it.
function showTip(chart, event) {
  const area = chart.querySelector(".nsewdrag").getBoundingClientRect();
  const pixels = (axis, size) => {
    const [low, high] = axis.range;
    return value => size * ((axis.type === "log" ? Math.log10(value) : value) - low) / (high - low);
  };
  const across = pixels(chart.layout.xaxis, area.width), up = pixels(chart.layout.yaxis, area.height);
  let nearest = REACH, text = null;
  for (const trace of figures[chart.id].data.filter(trace => trace.tips)) {
    // A later trace is drawn on top, so it wins unless an earlier dot is clearly nearer.
    let reach = Math.min(REACH, nearest + 2);
    trace.x.forEach((x, place) => {
      const distance = Math.hypot(
        area.left + across(x) - event.clientX, area.bottom - up(trace.y[place]) - event.clientY
      );
      if (distance < reach) {
        nearest = reach = distance;
        text = Array.isArray(trace.tips) ? trace.tips[place] : trace.tips;
      }
    });
  }
  tip.textContent = text;
  tip.hidden = text === null;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

draw();
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
addEventListener("scroll", () => { tip.hidden = true; });
for (const chart of document.querySelectorAll(".chart")) {
  chart.onpointermove = chart.onpointerdown = event => showTip(chart, event);
  chart.onpointerleave = event => { tip.hidden ||= event.pointerType === "mouse"; };
}

const table = document.getElementById("trials"), filters = document.getElementById("filters");
const cells = trial => trial.rows[0].cells;

for (const heading of table.tHead.querySelectorAll("th:has(button)")) {
  heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const value = trial => cells(trial)[heading.cellIndex].dataset.value ?? cells(trial)[heading.cellIndex].textContent;
    const order = (a, b) => !a - !b || sign * (isNaN(a - b) ? a.localeCompare(b) : a - b);  // Blanks go last.
    table.append(...[...table.tBodies].sort((a, b) => order(value(a), value(b))));
  };
}

for (const button of table.querySelectorAll("button.command")) {
  button.onclick = () => {
    const row = button.closest("tbody").rows[1];
    button.ariaExpanded = row.hidden;
    row.hidden = !row.hidden;
  };
}

filters.oninput = () => {
  const limit = filters.memory.value === "" ? null : filters.memory.value * table.dataset.unit;
  const chosen = [...filters.querySelectorAll("select")].filter(select => select.value);
  for (const trial of table.tBodies) {
    trial.hidden = (limit !== null && !(trial.dataset.memory <= limit))
      || (filters.frontier.checked && !trial.classList.contains("pareto"))
      || chosen.some(select => cells(trial)[select.dataset.column].textContent !== select.value);
  }
  const shown = [...table.tBodies].filter(trial => !trial.hidden);
  const [best] = shown.filter(trial => trial.dataset.loss).sort((a, b) => a.dataset.loss - b.dataset.loss);
  const verdict = best ? ` Trial ${cells(best)[0].textContent} has the best ${table.dataset.loss} among them.` : "";
  document.getElementById("shown").textContent = `${shown.length} of ${table.tBodies.length} trials.${verdict}`;
};
