// Panning and zooming by mouse, touch and keyboard.

const MAX_SCALE = 4;
const MAX_FIT_SCALE = 1.6;
const READABLE_SCALE = 0.9;
const MIN_TEXT_SCALE = 0.25; // below this, text is too small to read and is not painted
const TOOLBAR_WIDTH_PIXELS = 40;
const CLICK_TOLERANCE_PIXELS = 4; // a pointer that moves farther is dragging
const GESTURE_TIMEOUT_MS = 200;
const WHEEL_LINE_PIXELS = 30;
const MAX_WHEEL_PIXELS = 300;
const WHEEL_PIXELS_PER_LOG_SCALE = 500;
const PINCH_SPEED_FACTOR = 5;
const KEY_PAN_PIXELS = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] };
const KEY_ZOOM_FACTORS = { "+": 1.3, "=": 1.3, "-": 1 / 1.3 };

export class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  #pointers = new Map();
  #dragDistance = 0;
  #isFitted = true;
  #gestureTimer;

  /** `onClick` receives the target of a click that was not a drag, and `onIdle` the area in which to show text. */
  constructor(container, svg, onClick, onIdle) {
    this.container = container;
    this.svg = svg;
    this.onIdle = onIdle;
    this.drawingBox = { x: 0, y: 0, width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
    container.append(svg);
    container.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    container.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    container.addEventListener("keydown", (event) => this.#handleKey(event));
    container.addEventListener("click", (event) => {
      if (this.#dragDistance <= CLICK_TOLERANCE_PIXELS) onClick(event.target);
    });
    addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    for (const eventType of ["pointerup", "pointercancel"]) {
      addEventListener(eventType, (event) => this.#pointers.delete(event.pointerId));
    }
    new ResizeObserver(() => this.#handleResize()).observe(container);
    this.fitDrawing();
  }

  get isZoomedOut() {
    return this.scale < MIN_TEXT_SCALE;
  }

  fitDrawing() {
    this.#centerBox(this.drawingBox, this.#computeFitScale(this.drawingBox));
    this.#isFitted = true;
  }

  /** Center a box, at a readable scale if it fits. */
  revealBox(box) {
    this.#centerBox(box, Math.min(Math.max(this.scale, READABLE_SCALE), this.#computeFitScale(box)));
  }

  /** Zoom about a point of the container, by default its center. */
  applyZoom(factor, x = this.container.clientWidth / 2, y = this.container.clientHeight / 2) {
    const minScale = this.#computeFitScale(this.drawingBox) / 2;
    const scale = Math.min(Math.max(this.scale * factor, minScale), MAX_SCALE);
    const ratio = scale / this.scale;
    this.#setTransform(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale);
  }

  #computeFitScale({ width, height }) {
    const availableWidth = Math.max(this.container.clientWidth - 2 * TOOLBAR_WIDTH_PIXELS, TOOLBAR_WIDTH_PIXELS);
    return Math.min(availableWidth / width, this.container.clientHeight / (height + 16), MAX_FIT_SCALE);
  }

  #centerBox({ x, y, width, height }, scale) {
    const { clientWidth, clientHeight } = this.container;
    this.#setTransform(clientWidth / 2 - (x + width / 2) * scale, clientHeight / 2 - (y + height / 2) * scale, scale);
  }

  #setTransform(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale });
    this.#isFitted = false;
    this.svg.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    if (!this.container.classList.contains("moving")) this.#endGesture();
  }

  /** During a gesture the browser transforms its cached raster, and it repaints when the gesture ends. */
  #extendGesture() {
    this.container.classList.add("moving");
    clearTimeout(this.#gestureTimer);
    this.#gestureTimer = setTimeout(() => this.#endGesture(), GESTURE_TIMEOUT_MS);
  }

  /** Report the visible area, extended by half its size on each side to cover the next pan. */
  #endGesture() {
    const width = this.container.clientWidth / this.scale;
    const height = this.container.clientHeight / this.scale;
    const x = -this.x / this.scale - width / 2;
    const y = -this.y / this.scale - height / 2;
    this.container.classList.remove("moving");
    this.container.classList.toggle("zoomed-out", this.isZoomedOut);
    this.onIdle(this.isZoomedOut ? null : { x, y, width: 2 * width, height: 2 * height });
  }

  #zoomAtPointer(factor, { clientX, clientY }) {
    const { left, top } = this.container.getBoundingClientRect();
    this.applyZoom(factor, clientX - left, clientY - top);
  }

  #handleResize() {
    if (this.#isFitted) this.fitDrawing();
    else this.#endGesture();
  }

  #handleWheel(event) {
    event.preventDefault();
    let deltaPixels = event.deltaY;
    if (event.deltaMode) deltaPixels *= WHEEL_LINE_PIXELS;
    if (event.ctrlKey) deltaPixels *= PINCH_SPEED_FACTOR; // a touchpad pinch sets ctrlKey
    deltaPixels = Math.min(Math.max(deltaPixels, -MAX_WHEEL_PIXELS), MAX_WHEEL_PIXELS);
    this.#extendGesture();
    this.#zoomAtPointer(Math.exp(-deltaPixels / WHEEL_PIXELS_PER_LOG_SCALE), event);
  }

  #handlePointerDown(event) {
    if (event.button) return;
    if (!this.#pointers.size) this.#dragDistance = 0;
    this.#pointers.set(event.pointerId, event);
  }

  #handlePointerMove(event) {
    const previousEvent = this.#pointers.get(event.pointerId);
    if (!previousEvent) return;
    this.#pointers.set(event.pointerId, event);
    this.#dragDistance += computeDistance(previousEvent, event);
    if (this.#dragDistance <= CLICK_TOLERANCE_PIXELS) return;
    this.#extendGesture();
    const secondPointer = [...this.#pointers.values()].find((pointer) => pointer !== event);
    if (secondPointer) {
      const pinchFactor = computeDistance(event, secondPointer) / computeDistance(previousEvent, secondPointer);
      this.#zoomAtPointer(pinchFactor || 1, secondPointer);
    } else {
      const x = this.x + event.clientX - previousEvent.clientX;
      const y = this.y + event.clientY - previousEvent.clientY;
      this.#setTransform(x, y);
    }
  }

  #handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const panOffset = KEY_PAN_PIXELS[event.key];
    const zoomFactor = KEY_ZOOM_FACTORS[event.key];
    if (panOffset) this.#setTransform(this.x + panOffset[0], this.y + panOffset[1]);
    if (zoomFactor) this.applyZoom(zoomFactor);
    if (event.key === "0") this.fitDrawing();
  }
}

function computeDistance(firstEvent, secondEvent) {
  return Math.hypot(firstEvent.clientX - secondEvent.clientX, firstEvent.clientY - secondEvent.clientY);
}
