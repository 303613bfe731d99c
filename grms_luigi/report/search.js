// Searches the chunks that search.py writes. They are parsed on the first search, so that the page opens at once.
"use strict";

const MAX_SHOWN_MATCHES = 6;
const input = document.querySelector("#search input");
const summary = document.querySelector("#search output");
const results = document.querySelector("#matches");
const moreButton = document.querySelector("#more");
let products;
let pageChunks;
let remainingMatches = [];

function readChunks(className) {
  return Array.from(document.querySelectorAll(`script.${className}`), element => element.textContent);
}

/** Remove the differences of case, accents, character width and spacing. */
function foldText(text) {
  return text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replace(/\s+/g, " ").trim();
}

function readProducts() {
  const rows = readChunks("products").flatMap(chunk => JSON.parse(chunk));
  return rows.map(([id, name, rank, parentId], index) => {
    const text = foldText(`${name ?? ""} ${id} ${parentId ?? ""}`);
    return { id, name, rank, index, text };
  });
}

function readPage(product) {
  pageChunks ??= readChunks("page-lines");
  const prefix = `\n${product.index}:`;
  for (const chunk of pageChunks) {
    const start = chunk.indexOf(prefix);
    if (start >= 0) {
      const line = chunk.slice(start + prefix.length, chunk.indexOf("\n", start + 1));
      return line.split(",").map(index => products[index]);
    }
  }
  return [];
}

/** Return the products with every word of `query`: that id first, then that name, then the best sellers. */
function findProducts(query) {
  products ??= readProducts();
  const foldedQuery = foldText(query);
  const words = foldedQuery.split(" ");
  const idMatches = [];
  const nameMatches = [];
  const otherMatches = [];
  for (const product of products.filter(({ text }) => words.every(word => text.includes(word)))) {
    if (product.id === query) {
      idMatches.unshift(product);
    } else if (foldText(product.id) === foldedQuery) {
      idMatches.push(product);
    } else if (product.text.startsWith(foldedQuery) && foldText(product.name ?? "") === foldedQuery) {
      nameMatches.push(product);
    } else {
      otherMatches.push(product);
    }
  }
  return idMatches.concat(nameMatches, otherMatches.sort((left, right) => left.rank - right.rank));
}

function createElement(tagName, children, className = "") {
  const element = document.createElement(tagName);
  element.className = className;
  for (const child of children) {
    element.append(child); // a string becomes a text node, never markup
  }
  return element;
}

function createButton(product) {
  const id = createElement("bdi", [product.id]);
  const label = product.name ? [createElement("bdi", [product.name]), " ", createElement("code", [id])] : [id];
  const button = createElement("button", label);
  button.dataset.id = product.id;
  return button;
}

function createArticle(product) {
  const entries = readPage(product).map(other => createElement("li", [createButton(other)]));
  const body = entries.length
    ? createElement("ol", entries)
    : createElement("p", ["Nothing that may be recommended goes with this product."], "notice");
  return createElement("article", [createElement("div", [createElement("h3", [createButton(product)]), body])]);
}

function showMoreMatches() {
  results.append(...remainingMatches.splice(0, MAX_SHOWN_MATCHES).map(createArticle));
  moreButton.hidden = !remainingMatches.length;
}

function showMatches() {
  const query = input.value.trim();
  remainingMatches = query ? findProducts(query) : [];
  const count = remainingMatches.length;
  const countText = count === 1 ? "1 product matches." : `${count.toLocaleString("en")} products match.`;
  summary.value = query ? countText : "";
  document.querySelector("#examples").hidden = Boolean(query);
  results.replaceChildren();
  showMoreMatches();
}

input.addEventListener("input", showMatches);
moreButton.addEventListener("click", showMoreMatches);
document.addEventListener("click", event => {
  const button = event.target.closest("button[data-id]");
  if (button) {
    input.value = button.dataset.id;
    showMatches();
    document.querySelector("#pages").scrollIntoView();
  }
});
document.querySelector("#search").hidden = false;
showMatches(); // a browser may restore the input on reload
