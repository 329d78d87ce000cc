/** The interface through which a source reads an ingest log on the coordinator. Positions are record offsets. */

export interface IngestBatch {
  /** The records, as NDJSON. */
  bytes: Uint8Array;
  /** The position after this batch, and the end position of the log. */
  nextPosition: number;
  endPosition: number;
}

/** After the attempt has ended, these methods return `undefined`. */
export interface IngestServices {
  /** Waits for records at `position`, or at the oldest retained record if `position` is `undefined`. */
  read(streamName: string, position: number | undefined): Promise<IngestBatch | undefined>;
  getEndPosition(streamName: string): Promise<number | undefined>;
  trimLog(streamName: string, position: number): void;
}
