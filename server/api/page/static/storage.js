// A browser may forbid storage, or have no room left. The page then forgets at each reload.

function slot(area, name) {
  // Servers behind one proxy share an origin, and differ in their path.
  const key = `bitsift ${location.pathname} ${name}`;
  return {
    load(fallback) {
      try {
        return JSON.parse(window[area].getItem(key)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    save(value) {
      try {
        window[area].setItem(key, JSON.stringify(value));
      } catch (error) {
        console.warn(`The ${name} could not be stored`, error);
      }
    },
  };
}

export const storedSettings = slot("localStorage", "settings");
export const storedModel = slot("localStorage", "model");
export const storedPrecision = slot("localStorage", "precision");
// These two are private, and so end with the tab.
export const storedKey = slot("sessionStorage", "key");
export const storedTurns = slot("sessionStorage", "conversation");
