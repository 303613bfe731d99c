"use strict";
// A node is one part of a record, such as one item of a basket. Lineage follows nodes, and highlights their records.
const {texts, nodeRecords, nodeSources, steps} = JSON.parse(document.querySelector("#graph").textContent);
const nodeTargets = nodeSources.map(() => []);
nodeSources.forEach((sources, node) => sources.forEach(source => nodeTargets[source].push(node)));

// A large trace creates buttons only as a column is scrolled.
const BATCH_SIZE = texts.length > 2000 ? 20 : Infinity;
const SCROLL_MARGIN_PIXELS = 200;
const columns = [...document.querySelectorAll("section")].flatMap((section, step) =>
  [...section.querySelectorAll(".records")].map((list, phase) => ({
    list,
    records: steps[step][phase],
    mapperPairs: phase === 0 ? new Set(steps[step][1]) : null,
    listedRecords: [],
    isScrolled: false,
    classByRecord: new Map(),
  })));
const statusBar = document.querySelector("#bar");
const onlyCheckbox = statusBar.querySelector("#only");
const setStatus = (selector, text) => statusBar.querySelector(selector).textContent = text;
const formatCount = count => String(count).replace(/\B(?=(\d{3})+$)/g, ",");  // Intl is slow to initialize
const formatRecordCount = count => `${formatCount(count)} record${count === 1 ? "" : "s"}`;
const formatRecord = record => texts[record][0].replace("\t", " ").replaceAll("\t", "  ");
let selection = null;

function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  element.className = className;
  element.append(...children);
  return element;
}

function createButton(record) {
  const [text, ...explanation] = texts[record];
  const [key, ...fields] = text.split("\t");
  const value = fields.join("  ").split(/(?<=,)(?! )/).flatMap(piece => [piece, document.createElement("wbr")]);
  const button = createElement("button", "", createElement("bdi", "key", key), " ", createElement("bdi", "", ...value));
  if (explanation.length) button.append(createElement("small", "", explanation.join("\n")));
  button.dataset.record = record;
  return button;
}

function styleButton(button, column) {
  const className = column.classByRecord.get(Number(button.dataset.record)) ?? "";
  button.className = `record ${className}`;
  button.setAttribute("aria-pressed", className === "selected");
  return button;
}

function appendButtons(column) {
  const start = column.list.children.length;
  for (const record of column.listedRecords.slice(start, start + BATCH_SIZE)) {
    column.list.append(styleButton(createButton(record), column));
  }
}

function renderColumn(column, isClicked) {
  const {list, records, classByRecord} = column;
  const highlighted = records.filter(record => classByRecord.has(record));
  let listedRecords = records;
  if (selection && onlyCheckbox.checked) listedRecords = highlighted;
  else if (isClicked && column.listedRecords.length === records.length) listedRecords = column.listedRecords;
  else if (highlighted.length) listedRecords = [...highlighted, ...records.filter(record => !classByRecord.has(record))];
  if (listedRecords === column.listedRecords) {
    for (const button of list.children) styleButton(button, column);
  } else {
    column.listedRecords = listedRecords;
    list.replaceChildren();
    appendButtons(column);
    if (column.isScrolled) list.scrollTop = 0;
    column.isScrolled = false;
  }
  const shownCount = selection ? highlighted.length : records.length;
  const isComplete = !selection && records.length === Number(list.dataset.total);
  list.parentElement.querySelector(".lit").textContent = isComplete ? "" : `${formatCount(shownCount)} of `;
}

function findReachableNodes(nodes, edges) {
  const reached = new Set(nodes.flatMap(node => edges[node]));
  for (const node of reached) edges[node].forEach(nextNode => reached.add(nextNode));
  return [...reached];
}

function selectRecord(newSelection) {
  const clickedColumn = (newSelection ?? selection)?.column;
  selection = newSelection;
  const nodes = [...nodeRecords.keys()].filter(node => nodeRecords[node] === selection?.record);
  const ancestorNodes = findReachableNodes(nodes, nodeSources);
  const getRecords = someNodes => new Set(someNodes.map(node => nodeRecords[node]));
  const ancestors = getRecords(ancestorNodes);
  const descendants = getRecords(findReachableNodes(nodes, nodeTargets));
  for (const column of columns) {
    let columnAncestors = ancestors;
    if (column.mapperPairs) {  // of the steps that read a record, only some may be on a path to the selected one
      const pairNodes = [...nodes, ...ancestorNodes].filter(node => column.mapperPairs.has(nodeRecords[node]));
      columnAncestors = getRecords(pairNodes.flatMap(node => nodeSources[node]));
    }
    column.classByRecord.clear();
    for (const record of column.records) {
      if (record === selection?.record) column.classByRecord.set(record, "selected");
      else if (columnAncestors.has(record)) column.classByRecord.set(record, "before");
      else if (descendants.has(record)) column.classByRecord.set(record, "after");
    }
    renderColumn(column, column === clickedColumn);
  }
  document.body.classList.toggle("picking", selection !== null);
  setStatus("#picked", selection ? formatRecord(selection.record) : "");
  setStatus("#before", `comes from ${formatRecordCount(ancestors.size)}`);
  setStatus("#after", `goes to ${formatRecordCount(descendants.size)}`);
}

for (const column of columns) {
  const {list} = column;
  list.addEventListener("scroll", () => {
    column.isScrolled = list.scrollTop > 0;
    if (list.scrollHeight - list.scrollTop - list.clientHeight < SCROLL_MARGIN_PIXELS) appendButtons(column);
  });
  list.addEventListener("click", event => {
    const button = event.target.closest(".record");
    if (!button) return;
    const record = Number(button.dataset.record);
    selectRecord(record === selection?.record ? null : {record, column});
    list.querySelector(`[data-record="${record}"]`)?.focus({preventScroll: true});
  });
}
document.addEventListener("keydown", event => event.key === "Escape" && selectRecord(null));
statusBar.querySelector("#clear").addEventListener("click", () => selectRecord(null));
onlyCheckbox.addEventListener("change", () => selectRecord(selection));
selectRecord(null);
