// Views describe the page with `h`, and `patch` changes only what differs, so that focus, typed text, selection and
// open details outlive a refresh. Strings only ever become text nodes.

/** @typedef {{tag: string, props: Record<string, any>, children: Child[]}} Tag */
/** @typedef {Tag | string | number | false | null | undefined | Child[]} Child */

const SVG = "http://www.w3.org/2000/svg";

/** @type {WeakMap<Node, {key: string, props: Record<string, any>}>} */
const drawn = new WeakMap();

/**
 * @param {string} selector a tag and its classes, such as `p.note`
 * @param {Record<string, any> | null} [props] attributes, `on…` handlers, and a `key` for a row that can move
 * @param {Child[]} children
 * @returns {Tag}
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  return { tag, props: { ...props, class: [...classes, props?.class].filter(Boolean).join(" ") || null }, children };
}

/** Keyless children are matched by position. Absent ones count too, so a child that appears displaces no other. */
function flatten(children, path = "", into = new Map()) {
  children.forEach((child, index) => {
    const place = `${path}/${index}`;
    if (Array.isArray(child)) flatten(child, place, into);
    else if (child?.tag) {
      const key = `${child.tag} ${path} ${child.props.key ?? place}`;
      into.set(into.has(key) ? key + place : key, child);
    } else if (child || child === 0) into.set(place, String(child));
  });
  return into;
}

/** Whether a selection begins or ends in `node`. */
export function isSelected(node) {
  const selection = getSelection();
  return selection?.type === "Range" && (node.contains(selection.anchorNode) || node.contains(selection.focusNode));
}

function setProps(element, before, after) {
  for (const name of Object.keys({ ...before, ...after })) {
    const value = after[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) element[name] = value ?? null;
    else if (name === "value" || name === "checked") element[name] = value ?? "";
    else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

function create(parent, child) {
  if (typeof child === "string") return document.createTextNode(child);
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

/**
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, children) {
  const wanted = flatten(children);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = drawn.get(node)?.key;
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let cursor = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(parent, child);
    if (typeof child !== "string") {
      patch(node, child.children);
      setProps(node, drawn.get(node)?.props ?? {}, child.props);
    } else if (node.data !== child && !isSelected(node)) node.data = child;
    drawn.set(node, { key, props: child.props });

    // Moving a node drops its focus and selection, so the others move around it.
    if (node !== cursor && kept.has(key) && (node.contains(document.activeElement) || isSelected(node))) {
      while (cursor !== node) {
        const next = cursor.nextSibling;
        parent.append(cursor);
        cursor = next;
      }
    }
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}
