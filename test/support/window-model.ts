/** Record-at-a-time reference implementations of windows and lateness. */
import { agg, session, sliding } from 'millrace';

export interface Event {
  id: number;
  key: number;
  time: number;
}

export type WindowShape = { size: number; step: number } | { gap: number };

export const createWindow = (shape: WindowShape) =>
  'gap' in shape ? session(shape.gap) : sliding(shape.size, shape.step);

export const AGGREGATORS = {
  count: agg.count(),
  sum: agg.sum(({ id }: Event) => id),
  last: agg.max(({ id }: Event) => BigInt(id)),
  kinds: agg.countDistinct(({ id }: Event) => `kind ${id % 3}`),
};

interface Group {
  key: number;
  start: number;
  end: number;
  events: Event[];
}

export const summarizeGroup = ({ events, ...bounds }: Group) => ({
  ...bounds,
  count: events.length,
  sum: events.reduce((sum, { id }) => sum + id, 0),
  last: BigInt(Math.max(...events.map(({ id }) => id))),
  kinds: new Set(events.map(({ id }) => id % 3)).size,
});

/** With a lateness of Infinity, the result equals that of a batch run. */
export function computeExpectedWindows(
  events: Event[],
  shape: WindowShape,
  latenessMs = Infinity,
): { groups: Group[]; late: Event[] } {
  let openGroups: Group[] = [];
  const closedGroups: Group[] = [];
  const late: Event[] = [];
  let watermark = -Infinity;
  for (const event of events) {
    const { key, time } = event;
    if ('gap' in shape) {
      const overlapping = openGroups.filter(
        (candidate) => candidate.key === key && candidate.start < time + shape.gap && time < candidate.end,
      );
      const start = Math.min(time, ...overlapping.map((candidate) => candidate.start));
      const end = Math.max(time + shape.gap, ...overlapping.map((candidate) => candidate.end));
      openGroups = openGroups.filter((candidate) => !overlapping.includes(candidate));
      if (end <= watermark) late.push(event);
      else openGroups.push({ key, start, end, events: [...overlapping.flatMap(({ events }) => events), event] });
    } else {
      const { size, step } = shape;
      const lastStart = Math.floor(time / step) * step;
      if (lastStart + size <= watermark) late.push(event);
      for (let start = lastStart; start + size > Math.max(time, watermark); start -= step) {
        const group = openGroups.find((candidate) => candidate.key === key && candidate.start === start);
        if (group) group.events.push(event);
        else openGroups.push({ key, start, end: start + size, events: [event] });
      }
    }
    watermark = Math.max(watermark, time - latenessMs);
    closedGroups.push(...openGroups.filter(({ end }) => end <= watermark));
    openGroups = openGroups.filter(({ end }) => end > watermark);
  }
  return { groups: [...closedGroups, ...openGroups], late };
}
