import { decodeFrameBody, getRawSize } from '../../page/frame.ts';
import { Page } from '../../page/page.ts';
import type { ResultChunk, ResultFormat } from '../../plan/job.ts';

/** Returns a chunk's content for the result consumer. In the `pages` format, decodes concatenated frames to records. */
export function decodeResultContent({ content }: ResultChunk, format: ResultFormat): ResultChunk['content'] {
  if (format !== 'pages') return content;
  const records: unknown[] = [];
  for (
    let remainingBytes = content as Uint8Array;
    remainingBytes.length > 0;
    remainingBytes = remainingBytes.subarray(getRawSize(remainingBytes))
  )
    for (const record of new Page(decodeFrameBody(remainingBytes.subarray(0, getRawSize(remainingBytes)))).decodeRows())
      records.push(record);
  return records;
}
