"use strict";
// Elements and canvases. Text enters the page only as text nodes, never as markup.

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** @param {string} colour */
function swatch(colour) {
  const made = element("span", "swatch");
  made.style.background = colour;
  return made;
}

/** @param {string} id @param {boolean} isPressed */
function setPressed(id, isPressed) {
  byId(id).setAttribute("aria-pressed", String(isPressed));
}

/** @param {string} variable */
const themeColour = (variable) => getComputedStyle(document.body).getPropertyValue(variable);

/**
 * Clears a canvas, and sizes it for sharp drawing in CSS pixels.
 * @param {HTMLElement} target
 * @param {number} width
 * @param {number} height
 * @param {number} fontSize
 */
function freshContext(target, width, height, fontSize) {
  const canvas = /** @type {HTMLCanvasElement} */ (target);
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `${fontSize}px ${getComputedStyle(document.body).fontFamily}`;
  context.textBaseline = "middle";
  return context;
}

/**
 * Says whether there was something to focus.
 * @param {HTMLElement} container
 */
function focusFirstIn(container) {
  const first = /** @type {HTMLElement | null} */ (container.querySelector("[tabindex]"));
  first?.focus({ preventScroll: true });
  return !!first;
}

/**
 * Replaces the children. If one had the focus, it goes to the new one with that id, or else stays nearby.
 * @param {HTMLElement} container
 * @param {HTMLElement[]} children
 */
function refill(container, children) {
  const focused = document.activeElement,
    hadFocus = container.contains(focused);
  container.replaceChildren(...children);
  if (!hadFocus) return;
  const successor = document.getElementById(focused?.id ?? "");
  if (successor) successor.focus({ preventScroll: true });
  else focusFirstIn(container) || byId("scroller").focus({ preventScroll: true });
}
