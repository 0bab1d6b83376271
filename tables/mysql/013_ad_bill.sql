CREATE TABLE ad_bill (
    `date` DATE NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    advertiser VARCHAR(255) NOT NULL,
    campaign VARCHAR(255),
    name VARCHAR(255),
    gross BIGINT NOT NULL,
    valid BIGINT NOT NULL,
    invalid BIGINT NOT NULL,
    amount DECIMAL(30, 6) NOT NULL,
    waived DECIMAL(30, 6) NOT NULL,
    unpriced BIGINT NOT NULL,
    PRIMARY KEY (`date`, ad_id)
) $options COMMENT='adflow 013'
