import { closest, distance } from 'fastest-levenshtein';

/** Returns the candidate with the smallest edit distance to `name`, if the distance is at most `maxEdits`. */
export function findClosestName(name: string, candidates: readonly string[], maxEdits = Infinity): string | undefined {
  if (candidates.length === 0) return undefined;
  const closestName = closest(name, candidates);
  return distance(name, closestName) <= maxEdits ? closestName : undefined;
}
