/** Connects a client to an output buffer over HTTP. Each frame is verified and delivered as it arrives. */
import {
  createCorruptPageError,
  type Frame,
  FrameKind,
  getFrameKind,
  readFrameNumber,
  verifyChecksum,
} from '../page/frame.ts';
import { FrameReader } from '../page/frame-reader.ts';
import { type Backlog, type Connection, type ExchangeStats, PATH_PREFIX } from './protocol.ts';
import type { Transport } from './transport.ts';

export interface HttpConnectionOptions {
  transport: Transport;
  origin: string;
  /** The name of the output buffer at its endpoint. */
  bufferName: string;
  consumer: number;
  verifiesChecksums: boolean;
  stats: ExchangeStats;
}

const hasRecords = (frame: Frame) =>
  getFrameKind(frame) === FrameKind.page || getFrameKind(frame) === FrameKind.fragment;

function parseBacklog(endFrame: Frame, nextToken: number): Backlog {
  const backlog = { bytes: readFrameNumber(endFrame, 1), firstFrameBytes: readFrameNumber(endFrame, 2) };
  const isValid = backlog.firstFrameBytes >= 0 && backlog.bytes >= backlog.firstFrameBytes;
  if (readFrameNumber(endFrame, 0) !== nextToken || !isValid)
    throw createCorruptPageError(
      `invalid end frame (nextToken=${readFrameNumber(endFrame, 0)}, expected ${nextToken}; ` +
        `bytes=${backlog.bytes}, firstFrameBytes=${backlog.firstFrameBytes}, expected 0 <= firstFrameBytes <= bytes)`,
    );
  return backlog;
}

export function createHttpConnection({
  transport,
  origin,
  bufferName,
  consumer,
  verifiesChecksums,
  stats,
}: HttpConnectionOptions): Connection {
  const path = `${PATH_PREFIX}${bufferName}/${consumer}`;
  return {
    isRemote: true,
    description: `the worker at ${origin}`,
    async requestFrames({ token, allowance, waitMs }, onFrame) {
      let nextToken = token;
      let backlog: Backlog | undefined;
      let bodyBytes = 0;
      const reader = new FrameReader((frame) => {
        // Control frames are always verified: they are small, and a corrupt one could block the client indefinitely.
        if (verifiesChecksums || !hasRecords(frame)) verifyChecksum(frame);
        if (backlog)
          throw createCorruptPageError(`the response has a frame of kind ${getFrameKind(frame)} after its end frame`);
        if (getFrameKind(frame) === FrameKind.endOfResponse) backlog = parseBacklog(frame, nextToken);
        else {
          nextToken++;
          onFrame(frame);
        }
      });
      await transport(
        { method: 'GET', origin, path: `${path}/${token}?allowance=${allowance}&waitMs=${waitMs}` },
        (chunk) => {
          bodyBytes += chunk.length;
          stats.wireBytes += chunk.length;
          reader.write(chunk);
        },
      );
      if (!backlog) throw createCorruptPageError(`the response ended after ${bodyBytes} bytes without an end frame`);
      if (nextToken > token) stats.responses++;
      stats.maxResponseBytes = Math.max(stats.maxResponseBytes, bodyBytes);
      return backlog;
    },
    release: () => transport({ method: 'DELETE', origin, path }, () => {}),
  };
}
