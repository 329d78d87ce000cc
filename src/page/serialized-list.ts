/** A list sent between threads. A long list is encoded as pages, so each hop copies bytes instead of objects. */
import { decodeFrameBody, type Frame } from './frame.ts';
import { Page } from './page.ts';
import type { PageEncoder } from './page-encoder.ts';

export type SerializedList<T> = T[] | { pages: Frame[] };

const MIN_PAGED_ITEMS = 32;

export const serializeList = <T>(items: T[], encoder: PageEncoder): SerializedList<T> =>
  items.length < MIN_PAGED_ITEMS ? items : { pages: encoder.encode(items) };

export const deserializeList = <T>(list: SerializedList<T>): T[] =>
  Array.isArray(list) ? list : list.pages.flatMap((frame) => new Page<T>(decodeFrameBody(frame)).decodeRows());
