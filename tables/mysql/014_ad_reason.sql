CREATE TABLE ad_reason (
    `date` DATE NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    reason VARCHAR(255) NOT NULL,
    invalid_count BIGINT NOT NULL,
    waived DECIMAL(30, 6) NOT NULL,
    PRIMARY KEY (`date`, ad_id, reason)
) $options COMMENT='adflow 014'
