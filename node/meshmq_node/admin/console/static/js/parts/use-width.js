// A hook that measures an element.

import { useLayoutEffect, useRef, useState } from "../ui.js";

/** Returns a ref, and the current width of the element that the ref is attached to. */
export function useWidth() {
  const holder = useRef();
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    setWidth(holder.current.clientWidth);
    const observer = new ResizeObserver(([{ target }]) => setWidth(target.clientWidth));
    observer.observe(holder.current);
    return () => observer.disconnect();
  }, []);
  return [holder, width];
}
