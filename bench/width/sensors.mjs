/** These columns and `site` are the 200 columns of sensors.csv. */
export const SENSORS = Array.from({ length: 199 }, (_, i) => `sensor_${i}`);
