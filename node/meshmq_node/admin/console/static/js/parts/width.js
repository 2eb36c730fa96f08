import { useLayoutEffect, useRef, useState } from "../ui.js";

/** A ref, and the width of the element that is given it. */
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
