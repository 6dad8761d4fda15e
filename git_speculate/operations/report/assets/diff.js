"use strict";
// Computes the diff of two sides from the data that diff_data.py defines. It does not use the DOM.

const MAX_EDIT_COUNT = 2000; // beyond this, the search takes seconds, so a greedy diff is used

/** The page's data. A line is {tokens, text}; an unchanged line is the baseline's own object. */
class DiffData {
  constructor({ sides, contents }) {
    this.sides = new Map(sides.map((side) => [side.name, { ...side, files: new Map(side.files) }]));
    this.baseline = this.sides.get(sides[0].name);
    this.contents = contents;
  }

  getLines(index) {
    const content = this.contents[index];
    content.lines ??= (content.parts ?? []).flatMap((part) => {
      if (Array.isArray(part)) return this.getLines(content.base).slice(...part);
      return part.lines.map((tokens) => ({ tokens, text: tokens.map((t) => t.slice(1)).join("") }));
    });
    return content.lines;
  }

  /** Return the files that differ between the sides `oldName` and `newName`, sorted by path. */
  compareSides(oldName, newName) {
    const sides = [this.sides.get(oldName), this.sides.get(newName)];
    const files = [];
    for (const [baselinePath, original] of this.baseline.files) {
      const [before, after] = sides.map(({ files }) => (files.has(baselinePath) ? files.get(baselinePath) : original));
      const file = this.compareFile(before, after);
      if (file) files.push(file);
    }
    return files.sort((a, b) => (a.path < b.path ? -1 : 1));
  }

  /** Return the diff of `before` and `after`, either of which is null if its side lacks the file. */
  compareFile(before, after) {
    const [oldContent, newContent] = [before, after].map((version) => version && this.contents[version.content]);
    const isSameText = oldContent?.oid === newContent?.oid;
    if (isSameText && before?.path === after?.path && before?.mode === after?.mode) return null;
    const file = { path: (after ?? before).path, before, after, blocks: [], added: 0, deleted: 0 };
    if (isSameText) return file;
    file.note = newContent?.note ?? oldContent?.note;
    if (file.note) return file;

    file.oldLines = before ? this.getLines(before.content) : [];
    file.newLines = after ? this.getLines(after.content) : [];
    // Against the baseline, the unchanged lines are already known from git.
    const hasGitHunks = before && after && (newContent.base === before.content || oldContent.base === after.content);
    const getKeys = (lines) => (hasGitHunks ? lines : lines.map((line) => line.text));
    file.blocks = computeBlocks(getKeys(file.oldLines), getKeys(file.newLines));
    for (const block of file.blocks.filter(({ isCommon }) => !isCommon)) {
      file.deleted += block.oldEnd - block.oldStart;
      file.added += block.newEnd - block.newStart;
    }
    return file;
  }
}

/** Split `oldItems` and `newItems` into alternating common and differing blocks. */
function computeBlocks(oldItems, newItems) {
  const blocks = [];
  let oldStart = 0;
  let newStart = 0;
  const addDifferingBlock = (oldEnd, newEnd) => {
    if (oldEnd > oldStart || newEnd > newStart) blocks.push({ oldStart, oldEnd, newStart, newEnd });
  };
  for (const [i, j] of findCommonPairs(oldItems, newItems)) {
    addDifferingBlock(i, j);
    if (!blocks.at(-1)?.isCommon) blocks.push({ isCommon: true, oldStart: i, newStart: j });
    oldStart = i + 1;
    newStart = j + 1;
    Object.assign(blocks.at(-1), { oldEnd: oldStart, newEnd: newStart });
  }
  addDifferingBlock(oldItems.length, newItems.length);
  return blocks;
}

/** Return the indexes [i, j] of a common subsequence, first excluding items unique to one list. */
function findCommonPairs(oldItems, newItems) {
  const findSharedIndexes = (items, others) => {
    const otherItems = new Set(others);
    return [...items.keys()].filter((index) => otherItems.has(items[index]));
  };
  const oldIndexes = findSharedIndexes(oldItems, newItems);
  const newIndexes = findSharedIndexes(newItems, oldItems);
  const a = oldIndexes.map((index) => oldItems[index]);
  const b = newIndexes.map((index) => newItems[index]);
  const pairs = findOptimalPairs(a, b) ?? findGreedyPairs(a, b);
  return pairs.map(([i, j]) => [oldIndexes[i], newIndexes[j]]);
}

/** Run Myers's algorithm. `rounds[d][k + d]` is the furthest index in `a` after d edits on diagonal k. */
function findOptimalPairs(a, b) {
  const rounds = [];
  const getFurthest = (d, k) => (d < 0 ? 0 : rounds[d][k + d]);
  const isInsertion = (d, k) => k === -d || (k !== d && getFurthest(d - 1, k - 1) < getFurthest(d - 1, k + 1));
  const getStart = (d, k) => (isInsertion(d, k) ? getFurthest(d - 1, k + 1) : getFurthest(d - 1, k - 1) + 1);

  const traceBack = (edits, diagonal) => {
    const pairs = [];
    for (let d = edits, k = diagonal; d >= 0; d--) {
      for (let i = getFurthest(d, k) - 1; i >= getStart(d, k); i--) pairs.push([i, i - k]);
      k += isInsertion(d, k) ? 1 : -1;
    }
    return pairs.reverse();
  };

  for (let d = 0; d <= MAX_EDIT_COUNT; d++) {
    rounds.push(new Int32Array(2 * d + 1));
    for (let k = -d; k <= d; k += 2) {
      let i = getStart(d, k);
      while (i < a.length && i - k < b.length && a[i] === b[i - k]) i++;
      rounds[d][k + d] = i;
      if (i >= a.length && i - k >= b.length) return traceBack(d, k);
    }
  }
  return null;
}

/** Pair each item of `a` with the next nearby equal item of `b`. The diff is valid but not minimal. */
function findGreedyPairs(a, b) {
  const pairs = [];
  let next = 0;
  a.forEach((item, i) => {
    const offset = b.slice(next, next + 50).indexOf(item);
    if (offset < 0) return;
    pairs.push([i, next + offset]);
    next += offset + 1;
  });
  return pairs;
}

/** Return the differing range, in whole words, of `oldText` and of `newText` if they are similar. */
function findChangedRanges(oldText, newText) {
  if (oldText.length + newText.length > 2000) return [];
  const [a, b] = [oldText, newText].map((text) => text.match(/[\p{L}\p{N}_]+|[^]/gu));
  const minLength = Math.min(a.length, b.length);
  let head = 0;
  let tail = 0;
  while (head < minLength && a[head] === b[head]) head++;
  while (head + tail < minLength && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  const prefix = a.slice(0, head).join("");
  const suffix = a.slice(a.length - tail).join("");
  if ((prefix + suffix).trim().length < 4) return [];
  return [oldText, newText].map((text) => [prefix.length, text.length - suffix.length]);
}
